#include "support/drafts.hpp"

#include "core/parallel.hpp"
#include "model/sampling_options.hpp"
#include "support/random_model.hpp"
#include "support/traffic.hpp"

namespace kjit::test {
namespace {

struct Outcome {
  bool operator==(const Outcome&) const = default;

  std::vector<int> tokens;
  std::vector<std::vector<float>> logits;  // that `on_token` and the caller saw
};

/// Two turns, in the second of which `on_token` uses the decoder and then stops it.
Outcome converse(Decoder& decoder, GenerateOptions options) {
  decoder.reset();
  options.max_tokens = 150;
  options.end_tokens.emplace();
  Outcome outcome{decoder.generate(std::vector{1, 2, 3, 1, 2}, options)};
  outcome.logits.push_back(decoder.logits());
  int heard = 0;
  options.on_token = [&](int token) {
    if (++heard % 13 == 0) outcome.logits.push_back(decoder.logits());
    if (heard % 29 == 0) decoder.step(token);
    return heard < 71;
  };
  std::ranges::copy(decoder.generate({}, options), std::back_inserter(outcome.tokens));
  decoder.step(3);
  outcome.logits.push_back(decoder.logits());
  CHECK(decoder.position() == 5 + 150 + 71 + 2 + 1);
  return outcome;
}

ReplyPart answer_alone(Decoder& decoder, const Request& request) {
  GenerateOptions options{.max_tokens = request.max_tokens,
                          .seed = request.seed,
                          .end_tokens = request.end_tokens,
                          .log_probs = request.log_probs,
                          .mask = request.mask,
                          .min_tokens = request.min_tokens,
                          .logit_bias = request.logit_bias};
  models::for_each_sampling_option(
      [](const char* /*name*/, const char* /*help*/, auto from, auto& to) { to = from; }, request, options);
  decoder.reset();
  return {decoder.generate(request.prompt, options), decoder.log_probs()};
}

/// As a grammar's does, each mask depends on all the tokens before. So a call too many or too few shows.
TokenMask counting_mask() {
  return [sum = 0U](std::optional<int> latest, std::span<std::uint32_t> allowed) mutable {
    sum += latest.value_or(0) + 1;
    std::ranges::fill(allowed, ~(0x01010101U << sum % 8));
  };
}

}  // namespace

std::string near_config(std::string_view config) {
  const std::string fewer = replaced(config, R"("num_hidden_layers": 2)", R"("num_hidden_layers": 1)");
  return fewer.find("\"M*\"") != std::string::npos ? replaced(fewer, "\"M*\"", "\"M\"") : fewer;
}

void check_one_loop(const std::function<Model(std::string_view config)>& load, const std::string& config,
                    int count) {
  INFO(config);
  constexpr int longest = 400;
  const Model model = load(config);
  const Model near = load(near_config(config));
  std::vector<Request> requests = random_requests(count, longest, 7, 100);
  for (int i = 0; i < count; ++i) {
    if (i % 5 == 0) requests[i].mask = counting_mask();
    if (i % 3 != 0) continue;
    // These outgrow the cache together, and have so few tokens that they repeat themselves.
    requests[i].prompt.resize(10);
    requests[i].max_tokens = 270;
    requests[i].end_tokens->clear();
    if (i % 2 == 0)
      requests[i].mask = [](std::optional<int> /*latest*/, std::span<std::uint32_t> allowed) {
        std::ranges::fill(allowed, 0);
        allowed[0] = 3;
      };
  }
  const auto answers_of = [&](const DecoderOptions& options) {
    Decoder decoder{model, options};
    std::vector<ReplyPart> answers;
    answers.reserve(count);
    for (const Request& request : requests) answers.push_back(answer_alone(decoder, request));
    if (options.drafts > 0) CHECK(decoder.draft_counts().accepted > 0);
    return answers;
  };
  const std::vector<std::pair<int, std::optional<Model>>> ways{{0, {}}, {7, {}}, {3, near}, {5, model}};
  const auto alone = parallel_map(ways, [&](const auto& way) {
    return answers_of({.max_context = longest,
                       .drafts = way.first,
                       .draft_model = way.second,
                       .batch_invariant = true,
                       .always_draft = way.first != 7});
  });
  const auto count_different = [&](const std::vector<ReplyPart>& found) {
    int different = 0;
    for (int i = 0; i < count; ++i)
      different +=
          found[i].tokens != alone[0][i].tokens || found[i].log_probs != alone[0][i].log_probs ? 1 : 0;
    return different;
  };
  for (const std::vector<ReplyPart>& answers : alone) CHECK(count_different(answers) == 0);
  std::string counts;
  for (const auto& [drafts, draft_model] : ways) {
    INFO(drafts, " drafts");
    Scheduler scheduler{model,
                        {.sequences = 16,
                         .max_context = longest,
                         .tokens = 768,
                         .chunk = 100,
                         .batch_invariant = true,
                         .drafts = drafts,
                         .draft_model = draft_model,
                         .always_draft = drafts != 7}};
    CHECK(count_different(answer_shuffled(scheduler, requests, 0)) == 0);
    check_idle(scheduler);
    const auto [checked, accepted] = scheduler.draft_counts();
    counts += fmt::format(" {}/{} and {};", accepted, checked, scheduler.counts().set_aside);
    CHECK(scheduler.counts().set_aside > 0);
    if (drafts > 0) CHECK((accepted > 0 && accepted < checked));
  }
  MESSAGE("accepted drafts and preemptions:", counts);

  // A draft model that had lost its place would only be accepted less, so a twin must always be.
  for (Request& request : requests) {
    request = {.prompt = request.prompt,
               .max_tokens = request.max_tokens,
               .temperature = request.temperature,
               .seed = request.seed,
               .end_tokens = std::vector<int>{}};
  }
  Scheduler scheduler{model,
                      {.sequences = 16,
                       .max_context = longest,
                       .tokens = 768,
                       .chunk = 100,
                       .batch_invariant = true,
                       .draft_model = model,
                       .always_draft = true}};
  answer_shuffled(scheduler, requests, 0);
  CHECK(scheduler.draft_counts().accepted == scheduler.draft_counts().checked);
  CHECK((scheduler.draft_counts().checked > count && scheduler.counts().cached_tokens > 0));
}

void check_drafts(const std::function<Model(std::string_view config)>& load, std::string_view usual_config,
                  int drafts) {
  const std::string config = replaced(usual_config, "301", "9");  // so that the text repeats itself
  const Model model = load(config);
  // Its twin is always right, one with a layer less at times, and one with other weights by chance.
  const Model near = load(near_config(config));
  const Model other = load(replaced(config, R"("hidden_size": 32)", R"("hidden_size": 24)"));
  Decoder plain{model, {.max_context = 400}};
  std::vector<Decoder> drafting;
  for (const std::optional<Model>& drafter : {std::optional<Model>{}, {model}, {near}, {other}})
    drafting.emplace_back(model, DecoderOptions{.max_context = 400,
                                                .drafts = drafts,
                                                .draft_model = drafter,
                                                .always_draft = drafting.size() % 3 != 0});

  for (const GenerateOptions& options : {GenerateOptions{},
                                         {.temperature = 0.4, .top_k = 3, .seed = 5},
                                         {.temperature = 1.5, .top_p = 0.9, .seed = 6}}) {
    const Outcome expected = converse(plain, options);
    for (Decoder& decoder : drafting) CHECK((converse(decoder, options) == expected));
  }
  std::string counts;
  for (const Decoder& decoder : drafting)
    counts += fmt::format(" {}/{}", decoder.draft_counts().accepted, decoder.draft_counts().checked);
  MESSAGE("accepted from the context, a twin, a near model and another:", counts);
  CHECK(drafting[0].draft_counts().accepted > 0);
  CHECK(drafting[1].draft_counts().accepted > 0);
  CHECK(drafting[2].draft_counts().accepted > 0);
  CHECK(drafting[2].draft_counts().accepted < drafting[2].draft_counts().checked);
  CHECK(drafting[3].draft_counts().checked < 3 * 8 * drafts);  // its drafts do not pay
}

}  // namespace kjit::test
