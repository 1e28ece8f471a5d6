#include <unistd.h>

#include <fstream>

#include "engine/composed/side_by_side.hpp"
#include "engine/model_state.hpp"
#include "generate/loop.hpp"
#include "ops/tokens/sample.hpp"
#include "runtime/compiler_state.hpp"
#include "support/drafts.hpp"
#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"
#include "support/traffic.hpp"

namespace kjit::test {
namespace {

/// The logits before each of a reply's tokens, for a cache of one sequence.
std::vector<std::vector<float>> logits_alone(detail::CacheState& cache, const Request& request,
                                             const std::vector<int>& tokens) {
  const SequenceId sequence = cache.blocks.add();
  std::vector<std::vector<float>> rows;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    cache.forward(std::array{Feed{sequence, i == 0 ? request.prompt : std::span{tokens}.subspan(i - 1, 1)}},
                  DecoderEngine::composed);
    rows.push_back(cache.host_logits());
  }
  cache.blocks.remove(sequence);
  return rows;
}

/// Under five orders of arrival and sizes of cache and step.
void check_invariance(const Model& model, int count) {
  constexpr int longest = 500;
  std::vector<Request> requests = random_requests(count, longest, 1, 300);
  for (Request& request : requests) request.log_probs = request.log_probs.value_or(1);
  for (Request& request : std::span{requests}.last(count / 2)) {  // these outgrow a small cache together
    request.prompt.resize(10);
    request.max_tokens = 300;
    request.end_tokens->clear();
  }
  const auto answers = [&](SchedulerOptions options, unsigned seed) {
    options.max_context = longest;
    options.batch_invariant = true;
    Scheduler scheduler{model, options};
    return std::pair{answer_shuffled(scheduler, requests, seed), scheduler.counts()};
  };
  const std::vector<ReplyPart> first = answers({.sequences = count, .reuse_prefixes = false}, 0).first;
  std::int64_t cached = 0;
  std::int64_t set_aside = 0;
  unsigned seed = 1;
  for (const SchedulerOptions& options : {SchedulerOptions{.sequences = 16, .chunk = 512},
                                          {.tokens = 20 * longest, .chunk = 100},
                                          {.tokens = 6 * longest, .chunk = 333},
                                          {.sequences = 100, .tokens = 30 * longest, .chunk = 4096}}) {
    const auto [again, counts] = answers(options, ++seed);
    int different = 0;
    for (int i = 0; i < count; ++i)
      different += again[i].tokens != first[i].tokens || again[i].log_probs != first[i].log_probs ||
                           again[i].prompt_log_probs != first[i].prompt_log_probs
                       ? 1
                       : 0;
    CHECK_MESSAGE(different == 0, "order ", seed);
    cached += counts.cached_tokens;
    set_aside += counts.set_aside;
  }
  MESSAGE(count, " requests, five times: ", cached, " tokens were cached, and requests were preempted ",
          set_aside, " times");
  CHECK((cached > 0 && set_aside > 0));
}

std::int64_t resident_bytes() {
  std::int64_t all = 0;
  std::int64_t resident = 0;
  std::ifstream{"/proc/self/statm"} >> all >> resident;
  return resident * ::sysconf(_SC_PAGESIZE);
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE("a request is as near the reference under load as alone, with drafts and without") {
  check_together<GpuModels>(serving_configs(), [&](GpuModels& own, const std::string& config) {
    INFO(config);
    const Model near = own.load(near_config(config));
    const Model model = own.load(config);
    detail::CacheState alone{model, {.sequences = 1}};
    detail::CacheState exact{Model::load_reference(own.folder.path()), {.sequences = 1}};
    std::vector<Request> requests = random_requests(40, 500, 2, 100);
    for (Request& request : requests) request.log_probs = 2;
    // A few at a time, which the megakernel takes, and all at once.
    for (const auto& [sequences, draft_model] :
         {std::pair<int, std::optional<Model>>{4, {}}, {40, {}}, {2, near}, {1, model}, {40, near}}) {
      const unsigned seed = sequences < 40 ? 1 : 2;
      Scheduler scheduler{model,
                          {.sequences = sequences,
                           .max_context = 500,
                           .tokens = 4096,
                           .chunk = 150,
                           .draft_model = draft_model,
                           .always_draft = true}};
      REQUIRE(scheduler.engine() == DecoderEngine::megakernel);
      const std::vector<ReplyPart> replies = answer_shuffled(scheduler, requests, seed);
      std::vector<float> served;
      std::vector<float> lone;
      std::vector<float> expected;
      for (std::size_t i = 0; i < requests.size(); ++i) {
        const auto lone_rows = logits_alone(alone, requests[i], replies[i].tokens);
        const auto exact_rows = logits_alone(exact, requests[i], replies[i].tokens);
        for (std::size_t step = 0; step < exact_rows.size(); ++step) {
          const int token = replies[i].tokens[step];
          served.push_back(replies[i].log_probs[step].log_prob);
          lone.push_back(static_cast<float>(ops::LogProbs{lone_rows[step]}.of(token)));
          expected.push_back(static_cast<float>(ops::LogProbs{exact_rows[step]}.of(token)));
        }
      }
      MESSAGE("mean error served: ", mean_difference(served, expected),
              "; alone: ", mean_difference(lone, expected));
      CHECK(mean_difference(served, expected) <= 1.25 * mean_difference(lone, expected));
      CHECK(largest_difference(served, expected) <= 2 * largest_difference(lone, expected));
      check_idle(scheduler);
      if (draft_model) CHECK(scheduler.draft_counts().accepted > 0);
    }
  });
}

TEST_CASE("requests that read their common keys once are as near the reference as they are alone") {
  check_together<GpuModels>(std::array{cache_configs()[0], cache_configs()[1]}, [](GpuModels& own,
                                                                                   const std::string& small) {
    // Keys must be large for it to pay.
    const std::string config =
        replaced(small, R"("num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16)",
                 R"("num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128)");
    INFO(config);
    const Model model = own.load(config);
    detail::CacheState alone{model, {.sequences = 1}};
    detail::CacheState exact{Model::load_reference(own.folder.path()), {.sequences = 1}};
    for (const std::optional<Model>& draft_model : {std::optional<Model>{}, {model}}) {
      const SchedulerOptions options{.sequences = 100,
                                     .max_context = 800,
                                     .chunk = 500,
                                     .drafts = draft_model ? 2 : 0,
                                     .draft_model = draft_model,
                                     .always_draft = true};
      models::Loop loop{model, models::Settings::of(state_of(model), options)};
      std::set<std::pair<bool, bool>> kinds;  // of the passes that shared: with no prompt, and with no drafts
      std::set<bool> side_by_side;            // with no prompt
      loop.on_plan = [&](const models::StepPlan& step) {
        for (const models::Pass& pass : step.passes) {
          if (models::multiprocessors_aside(pass, *loop.cache.config.ops_of<models::Attention>().back(),
                                            loop.cache.layout, own.context.device().multiprocessors) > 0)
            side_by_side.insert(pass.decodes());
          if (!pass.shared.empty()) kinds.emplace(pass.decodes(), pass.singles() == std::ssize(pass.pieces));
        }
      };
      std::vector<Request> requests;
      models::Tasks tasks;
      for (unsigned i = 0; i < 90; ++i) {  // on two documents, but for every ninth
        std::vector<int> prompt =
            random_tokens(i % 9 == 4 ? 20 : 512 + 130 * static_cast<int>(i % 2), 2 + i % 2);
        std::ranges::copy(random_tokens(1 + static_cast<int>(i % 50), 9 + i), std::back_inserter(prompt));
        requests.push_back(
            {.prompt = prompt, .max_tokens = 30, .end_tokens = std::vector<int>{}, .log_probs = 0});
        tasks.push_back(std::make_shared<models::Task>(requests.back(), loop.cache.config));
        tasks.back()->number = i + 1;
        loop.policy.add(tasks.back());
      }
      while (!loop.policy.is_idle()) loop.step();
      CHECK(kinds.contains({true, !draft_model}));
      CHECK((draft_model || (kinds.contains({false, false}) && side_by_side.size() == 2)));

      std::vector<float> served;
      std::vector<float> lone;
      std::vector<float> checked;
      std::vector<float> expected;
      for (std::size_t i = 0; i < tasks.size(); ++i) {
        const auto add = [&](std::vector<float>& all, detail::CacheState& cache) {
          auto token = tasks[i]->generated.begin();
          for (const std::vector<float>& row : logits_alone(cache, requests[i], tasks[i]->generated))
            all.push_back(static_cast<float>(ops::LogProbs{row}.of(*token++)));
        };
        for (const TokenLogProbs& score : tasks[i]->scores) served.push_back(score.log_prob);
        add(lone, alone);
        if (i >= 5) continue;  // the reference is slow
        add(checked, alone);
        add(expected, exact);
      }
      const double error = mean_difference({served.begin(), served.begin() + std::ssize(expected)}, expected);
      MESSAGE("mean error served: ", error, "; alone: ", mean_difference(checked, expected),
              "; largest from alone ", largest_difference(served, lone), " and ",
              largest_difference(checked, expected));
      CHECK(error <= 1.25 * mean_difference(checked, expected));
      CHECK(largest_difference(served, lone) <= 3 * largest_difference(checked, expected));
    }
  });
}

TEST_CASE_FIXTURE(GpuModels,
                  "a scheduler's steps go to the engine that it names, and a fallback is reported") {
  const Model model = load(serving_configs()[0]);
  const Request request{.prompt = {1, 2}, .max_tokens = 20, .end_tokens = std::vector<int>{}, .log_probs = 0};
  const auto served = [&](const Model& own, const SchedulerOptions& options, DecoderEngine expected) {
    Scheduler scheduler{own, options};
    CHECK(scheduler.engine() == expected);
    return scheduler.submit(request).read_all().log_probs;
  };
  const CapturedLog log;
  const auto composed =
      served(model, {.max_context = 100, .engine = DecoderEngine::composed}, DecoderEngine::composed);
  if (DecoderEngine::megakernel == DecoderEngine::composed) return;
  CHECK((served(model, {.max_context = 100}, DecoderEngine::megakernel) != composed));
  CHECK(log.text.empty());

  served(model, {.max_context = 100, .dtype = DType::e4m3}, DecoderEngine::megakernel);
  state_of(compiler).rewrite = [](Program program) {
    if (program.name.ends_with("decode.cuh")) program.source = "#error planted";
    return program;
  };
  CHECK((served(model, {.max_context = 100}, DecoderEngine::composed) == composed));
  CHECK_CONTAINS(log.text, "planted");
}

TEST_CASE("evicted prefixes come back from host memory with their bits") {
  std::vector<std::string> configs = serving_configs();
  configs.emplace_back(latent_configs()[1]);
  check_together<GpuModels>(configs, [](GpuModels& own, const std::string& config) {
    INFO(config);
    check_host_cache(own.load(config));
  });
}

TEST_CASE("a NaN reaches no earlier token, and no other request") {
  constexpr int poison = 5;
  std::vector<int> healthy = random_tokens(200);
  std::ranges::replace(healthy, poison, poison + 1);
  check_together<GpuModels>(
      std::array{cache_configs()[0], cache_configs()[1], small_configs()[3], latent_configs()[1]},
      [&](GpuModels& own, const std::string& usual) {
        const std::string config = R"({"tie_word_embeddings": false, )" + usual.substr(1);
        INFO(config);
        write_random_model(own.folder, config);
        plant_nan(own.folder, "embed_tokens.weight", std::int64_t{poison} * parse_config(config).hidden);
        const Model model = Model::load(own.compiler, own.folder.path());
        const auto logits_of = [&](const std::vector<int>& tokens) {
          Cache cache{model, {.sequences = 1, .max_context = 200}};
          model.forward(cache, std::array{Feed{cache.add(), tokens, 200}});
          return cache.logits();
        };
        const std::vector<float> clean = logits_of(healthy);
        for (const int place : {1, 41, 128, 150}) {
          std::vector<int> tokens = healthy;
          tokens[place] = poison;
          const std::vector<float> rows = logits_of(tokens);
          const auto first = rows.begin() + std::int64_t{place} * model.vocabulary();
          CHECK_MESSAGE(std::equal(rows.begin(), first, clean.begin()), "before ", place);
          CHECK_MESSAGE(std::all_of(first, rows.end(), [](float logit) { return std::isnan(logit); }),
                        "from ", place);
        }

        Scheduler scheduler{model, {.max_context = 300}};
        std::vector<int> doomed{healthy.begin(), healthy.begin() + 128};
        doomed.push_back(poison);
        Reply failing = scheduler.submit({.prompt = doomed, .max_tokens = 1});
        Reply beside = scheduler.submit({.prompt = healthy, .max_tokens = 1});
        CHECK_ERROR(Error, "no token is possible", failing.read_all());
        CHECK(beside.read_all().tokens.size() == 1);
        CHECK(scheduler.submit({.prompt = healthy, .max_tokens = 1}).read_all().tokens.size() == 1);
      });
}

TEST_CASE_FIXTURE(GpuModels, "each row is drawn with its own settings, penalties and mask") {
  const Model model = load(serving_configs()[1]);
  detail::CacheState alone{model, {.sequences = 1}, {.batch_invariant = true}};
  Scheduler scheduler{model, {.sequences = 300, .max_context = 200, .batch_invariant = true}};
  const std::vector<Request> requests = random_requests(400, 200, 3);
  const std::vector<ReplyPart> replies = answer_shuffled(scheduler, requests, 0);
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const std::vector<int>& tokens = replies[i].tokens;
    const std::vector<TokenLogProbs>& log_probs = replies[i].log_probs;
    const auto rows = logits_alone(alone, requests[i], tokens);
    for (std::size_t step = 0; step < rows.size(); ++step) {
      REQUIRE(tokens[step] == expected_token(requests[i], std::span{tokens}.first(step), rows[step]));
      if (!requests[i].log_probs) continue;
      const ops::LogProbs exact{rows[step]};
      REQUIRE(std::abs(log_probs[step].log_prob - exact.of(tokens[step])) < 1e-5);
      std::vector<int> likeliest;
      for (const auto& [token, log_prob] : log_probs[step].likeliest) {
        likeliest.push_back(token);
        REQUIRE(std::abs(log_prob - exact.of(token)) < 1e-5);
      }
      REQUIRE(likeliest == exact.likeliest(*requests[i].log_probs));
    }
  }
}

TEST_CASE_FIXTURE(GpuModels, "a request with no possible token fails alone") {
  Scheduler scheduler{load(serving_configs()[0]), {.sequences = 40, .max_context = 100}};
  for (const int others : {0, 3, 30}) {
    Request request{.prompt = {1, 2}, .max_tokens = 50, .end_tokens = std::vector<int>{}};
    std::vector<Reply> replies;
    Request doomed = request;
    doomed.mask = [draws = 0](std::optional<int> /*latest*/, std::span<std::uint32_t> allowed) mutable {
      if (++draws == 10) std::ranges::fill(allowed, 0);
    };
    replies.push_back(scheduler.submit(doomed));
    for (int i = 0; i < others; ++i) replies.push_back(scheduler.submit(request));
    CHECK_ERROR(Error, "no token is possible", replies[0].read_all());
    for (Reply& reply : std::span{replies}.subspan(1)) CHECK(reply.read_all().tokens.size() == 50);
  }
  check_idle(scheduler);
}

TEST_CASE("batch_invariant holds at the shapes of Llama-3.2-1B and Qwen3.5-0.8B") {
  check_together<Gpu>(std::array{llama_1b_config, qwen3_5_0_8b_config},
                      [](Gpu& own, std::string_view config) {
                        check_invariance(models::random_model(own.compiler, parse_config(config)), 200);
                      });
}

TEST_CASE("batch_invariant holds with windows, longrope and quantised weights") {
  check_together<GpuModels>(serving_configs(), [](GpuModels& own, const std::string& config) {
    check_invariance(own.load(config), 100);
  });
  check_together<Gpu>(std::array{"int4", "fp8", "int6-2:4"}, [](Gpu& own, const char* format) {
    check_invariance(models::random_model(own.compiler, packed_config(quantizable_configs()[0], {format})),
                     100);
  });
}

TEST_CASE("batch_invariant holds with lent keys, Mamba-2 and sinks") {
  check_together<GpuModels>(std::array{0, 2, 4}, [](GpuModels& own, int i) {
    check_invariance(own.load(branching_configs()[i]), 60);
  });
}

TEST_CASE_FIXTURE(GpuModels, "20,000 requests with cancellations leave every page free and memory flat") {
  // The storm keeps 160 requests open, which want over ten times this cache.
  Scheduler scheduler{load(serving_configs()[0]),
                      {.max_context = 400, .tokens = 4096, .host_cache_bytes = 4 << 20}};
  std::vector<std::int64_t> host;
  std::vector<std::size_t> device;
  for (unsigned round = 1; round <= 10; ++round) {
    storm(scheduler, 2000, round);
    check_idle(scheduler);
    host.push_back(resident_bytes());
    device.push_back(context.pool().reserved_bytes());
  }
  MESSAGE("after 4,000 requests and after all, KiB resident: ", host[1] >> 10, " and ", host.back() >> 10,
          "; on the GPU: ", device[1] >> 10, " and ", device.back() >> 10,
          "; preemptions: ", scheduler.counts().set_aside);
  CHECK(scheduler.counts().set_aside > 0);
  CHECK(host.back() - host[1] < 16 << 20);
  CHECK(device.back() == device[1]);
}

TEST_SUITE_END();

}  // namespace kjit::test
