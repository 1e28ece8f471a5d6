#include "cli/model_inputs.hpp"
#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/text.hpp"
#include "models/measures/scorer.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::cli {

Status perplexity(const Options& options) {
  Language& language = language_for(options, "perplexity");
  std::vector<fs::path> folders{chosen_model(options, options.model)};
  if (options.against) folders.push_back(chosen_model(options, *options.against));
  int longest = INT32_MAX;
  for (const fs::path& folder : folders)
    longest = std::min(longest, models::Checkpoint{folder}.config().max_positions);
  const int window = options.window ? parse_int("--window", *options.window) : std::min(longest, 2048);
  ops::require_range("--window", window, 2, longest, "the model's max_position_embeddings");

  if (!language.open_tokenizer(folders[0])) fail("{} has no tokenizer", quote(folders[0].native()));
  if (options.against && !language.shares_tokens(folders[1]))
    fail("--against: the tokenizer of {} has other tokens", quote(folders[1].native()));
  language.open_text(options.text);
  std::vector<int> tokens = language.read_tokens();
  if (tokens.empty()) fail("{} has no text", quote(options.text));

  const Model model = load_model(options, folders[0]);
  const auto against = options.against ? std::optional{load_model(options, folders[1])} : std::nullopt;
  models::Scorer scorer{model, against, window, language.start_tokens()};
  for (; !tokens.empty(); tokens = language.read_tokens()) scorer.add(tokens);
  const models::Scores scores = scorer.finish();

  if (options.json) {
    Json::Object result{{"perplexity", scores.perplexity}, {"tokens", scores.tokens}, {"window", window}};
    if (against) result.insert(result.end(), {{"kl", scores.divergence}, {"top1", scores.same_top}});
    fmt::print("{}\n", Json{result}.dump(true));
    return success;
  }
  fmt::print("perplexity {:.4f} over {} tokens, in windows of {}\n", scores.perplexity, scores.tokens,
             window);
  if (against) {
    fmt::print("KL divergence {:.4g} nats a token; the top tokens agree {:.2f}% of the time\n",
               scores.divergence, 100 * scores.same_top);
  }
  return success;
}

}  // namespace kjit::cli
