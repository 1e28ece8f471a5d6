#include "support/drafts.hpp"

#include "support/random_model.hpp"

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

}  // namespace

void check_drafts(const std::function<Model(std::string_view config)>& load, std::string_view usual_config,
                  int drafts) {
  const std::string config = replaced(usual_config, "301", "9");  // so that the text repeats itself
  const Model model = load(config);
  // Its twin is always right, one with a layer less at times, and one with other weights by chance.
  const Model near = load(replaced(config, R"("num_hidden_layers": 2)", R"("num_hidden_layers": 1)"));
  const Model other = load(replaced(config, R"("hidden_size": 32)", R"("hidden_size": 24)"));
  Decoder plain{model, {.max_context = 400}};
  std::vector<Decoder> drafting;
  for (const std::optional<Model>& drafter : {std::optional<Model>{}, {model}, {near}, {other}})
    drafting.emplace_back(model,
                          DecoderOptions{.max_context = 400, .drafts = drafts, .draft_model = drafter});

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
  CHECK(drafting[3].draft_counts().checked < 3 * 8 * drafts);  // it has backed off
}

}  // namespace kjit::test
