#include "eval/rates.hpp"

#include <algorithm>
#include <random>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "eval/scorer.hpp"
#include "generate/loop.hpp"

namespace kjit::models {
namespace {

constexpr int timed_runs = 3;

std::vector<int> random_tokens(const auto& model, std::size_t count) {
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run has the same prompts
  std::vector<int> tokens(count);
  for (int& token : tokens) token = static_cast<int>(random() % model.vocabulary());
  return tokens;
}

/// `run(mark)` calls `mark()` when it has the first tokens, and after each step.
Rates median_rates(const Workload& workload, const std::function<void(const std::function<void()>&)>& run) {
  std::vector<double> prefill;
  std::vector<double> decode;
  for (int i = -1; i < timed_runs; ++i) {
    const Stopwatch clock;
    double first = 0;
    double last = 0;
    run([&] { (first == 0 ? first : last) = clock.microseconds(); });
    if (i < 0) continue;
    prefill.push_back(1e6 * workload.batch * workload.prompt / first);
    decode.push_back(1e6 * workload.batch * workload.generate / (last - first));
  }
  return {median(prefill), median(decode)};
}

void require_engine(const Workload& workload, DecoderEngine engine) {
  if (workload.engine && engine != workload.engine)
    fail<Unavailable>("the {} cannot run here", to_string(*workload.engine));
}

Rates rates_of_decoder(const Model& model, const Workload& workload) {
  Decoder decoder{model,
                  {.max_context = workload.prompt + workload.generate + 1,
                   .engine = workload.engine,
                   .dtype = workload.cache_dtype}};
  require_engine(workload, decoder.engine());
  const std::vector<int> prompt = random_tokens(model, workload.prompt);
  Rates rates = median_rates(workload, [&](const std::function<void()>& mark) {
    decoder.generate(prompt, {.max_tokens = workload.generate + 1,
                              .end_tokens = std::vector<int>{},
                              .on_token = [&](int /*token*/) {
                                mark();
                                return true;
                              }});
    decoder.logits();  // so that the next run does not wait for this one's last step
    decoder.reset();
  });
  rates.engine = decoder.engine();
  return rates;
}

/// Proposes the start of a random prompt, which is nearly always rejected.
class WrongDrafter final : public Drafter {
 public:
  void propose(const Task& task, int most, std::vector<int>& ids) const override {
    for (int i = 0; i < most; ++i) ids.push_back(task.tokens[i % task.prompt_size]);
  }
};

Rates rates_of_loop(const Model& model, const Workload& workload, int drafts, const TimedDrafter& drafter) {
  // Room for every draft to be accepted, so that no step has fewer.
  const int most_tokens = drafts == 0 ? workload.generate + 1 : (workload.generate + 2) * (drafts + 1);
  const ModelConfig& config = state_of(model).config;
  const int max_context = std::min(workload.prompt + most_tokens, config.max_positions);
  Loop loop{model,
            Settings::check(config,
                            {.sequences = workload.batch,
                             .max_context = max_context,
                             .chunk = std::max(workload.batch * (drafts + 1), CacheOptions{}.chunk),
                             .reuse_prefixes = false,
                             .dtype = workload.cache_dtype,
                             .engine = workload.engine,
                             .drafts = drafts,
                             .draft_model = drafter.model,
                             .draft_format = drafter.format,
                             .always_draft = true},
                            true),
            drafts > 0 && !drafter.model ? std::make_unique<WrongDrafter>() : nullptr};
  const std::vector<int> prompts = random_tokens(model, std::int64_t{workload.batch} * workload.prompt);
  std::vector<Feed> batch;
  for (std::size_t first = 0; first < prompts.size(); first += workload.prompt)
    batch.push_back({loop.cache.blocks.add(), std::span{prompts}.subspan(first, workload.prompt)});
  Rates rates = median_rates(workload, [&](const std::function<void()>& mark) {
    loop.forward(batch, workload.engine);
    Tasks tasks;
    for (const Feed& feed : batch) {
      Request request{.prompt = {feed.tokens.begin(), feed.tokens.end()},
                      .max_tokens = max_context - workload.prompt,
                      .end_tokens = std::vector<int>{}};
      Task& task = *tasks.emplace_back(std::make_shared<Task>(std::move(request), config));
      task.number = tasks.size();
      task.sequence = feed.sequence;
    }
    loop.adopt(tasks);
    for (int step = 0; step <= workload.generate; ++step) {
      step < workload.generate ? loop.step() : loop.collect();
      for (const std::shared_ptr<Task>& task : tasks) {
        if (task->error) std::rethrow_exception(task->error);
      }
      mark();
    }
    for (const std::shared_ptr<Task>& task : tasks) {
      loop.policy.remove(*task);
      loop.cache.blocks.truncate(*task->sequence, 0);
    }
  });
  rates.engine = loop.cache.runner.latest_engine;
  require_engine(workload, rates.engine);
  return rates;
}

}  // namespace

Rates measure_rates(const Model& model, const Workload& workload, int drafts, const TimedDrafter& drafter) {
  return workload.batch == 1 && drafts == 0 ? rates_of_decoder(model, workload)
                                            : rates_of_loop(model, workload, drafts, drafter);
}

double measure_load(Scheduler& scheduler, const Workload& each, int requests) {
  const int first = std::min(requests, 20);
  const std::vector<int> prompts = random_tokens(scheduler, std::int64_t{first + requests} * each.prompt);
  auto next = prompts.begin();
  const auto seconds_for = [&](int count, int generate) {
    const Stopwatch clock;
    std::vector<Reply> replies;
    for (int i = 0; i < count; ++i, next += each.prompt)
      replies.push_back(scheduler.submit(
          {.prompt = {next, next + each.prompt}, .max_tokens = generate, .end_tokens = std::vector<int>{}}));
    for (Reply& reply : replies) reply.read_all();
    return clock.microseconds() / 1e6;
  };
  seconds_for(first, std::min(each.generate, 8));
  return seconds_for(requests, each.generate);
}

double measure_scoring_rate(const Model& model, int window) {
  Scorer scorer{model, {}, window, {}};
  const std::vector<int> text = random_tokens(model, window);
  std::vector<double> rates;
  for (int i = -1; i < timed_runs; ++i) {
    const Stopwatch clock;
    scorer.add(text);
    if (const auto tokens = static_cast<double>(scorer.finish().tokens); i >= 0)
      rates.push_back(1e6 * tokens / clock.microseconds());
  }
  return median(rates);
}

}  // namespace kjit::models
