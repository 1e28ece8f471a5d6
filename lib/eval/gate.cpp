#include "eval/gate.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::models {
namespace {

bool all_finite(const std::vector<float>& logits) {
  return std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
}

std::vector<float> finite_logits(const Decoder& decoder, const CorpusItem& item, std::size_t step) {
  std::vector<float> logits = decoder.logits();
  if (!all_finite(logits)) fail<Error>("prompt {}, step {}: the logits are not finite", item.id.dump(), step);
  return logits;
}

TopLogits top_of(const std::vector<float>& logits) {
  TopLogits top{ops::LogProbs{logits}.likeliest(std::min<int>(TopLogits::kept, std::ssize(logits)))};
  for (const int token : top.tokens) top.logits.push_back(logits[token]);
  return top;
}

/// Gives every step's logits.
std::vector<std::vector<float>> run_greedily(Decoder& decoder, CorpusItem& item, int most) {
  std::vector<std::vector<float>> all;
  decoder.reset();
  decoder.prefill(item.prompt_tokens);
  while (true) {
    all.push_back(finite_logits(decoder, item, all.size()));
    const int token = item.generated.emplace_back(item.steps.emplace_back(top_of(all.back())).tokens[0]);
    if (std::ssize(all) >= most || std::ranges::binary_search(decoder.end_tokens(), token)) return all;
    decoder.step(token);
  }
}

double difference_by_steps(Decoder& decoder, const CorpusItem& item,
                           const std::vector<std::vector<float>>& recorded) {
  decoder.reset();
  for (const int token : item.prompt_tokens) decoder.step(token);
  double largest = 0;
  for (std::size_t step = 0; step < recorded.size(); ++step) {
    if (step > 0) decoder.step(item.generated[step - 1]);
    const std::vector<float> logits = finite_logits(decoder, item, step);
    for (std::size_t i = 0; i < logits.size(); ++i)
      largest = std::max<double>(largest, std::abs(logits[i] - recorded[step][i]));
  }
  return largest;
}

/// Gives what is wrong with a step, if anything is.
std::string compare(const std::vector<float>& logits, const CorpusItem& item, std::size_t step,
                    std::optional<double> bound, double& largest_error) {
  if (!all_finite(logits)) return "the logits are not finite";
  const auto chosen = std::ranges::max_element(logits) - logits.begin();
  bool may_differ = false;
  if (!item.steps.empty()) {
    const auto& [tokens, stored] = item.steps[step];
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      const double error = std::abs(logits.at(tokens[i]) - stored[i]);
      largest_error = std::max(largest_error, error);
      if (bound && error > *bound)
        return fmt::format("the logit of token {} is {:.6g}, expected {:.6g} within {:.3g}", tokens[i],
                           logits[tokens[i]], stored[i], *bound);
    }
    may_differ = bound && stored.size() > 1 && stored[0] - stored[1] < 2 * *bound;
    if (may_differ && logits[chosen] > stored[0] + *bound)
      return fmt::format("the logit of token {} is {:.6g}, more than {:.3g} above the stored highest", chosen,
                         logits[chosen], *bound);
  }
  if (chosen == item.generated[step] || may_differ) return {};
  return fmt::format("the top token is {}, expected {}", chosen, item.generated[step]);
}

}  // namespace

double bound_for(double largest_logit, double difference) {
  const double ceiling = largest_logit / 8;
  if (difference > ceiling) {
    fail<Error>(
        "prefill and steps differ by {:.3g} in a logit, more than 1/8 of the largest, {:.3g}: a kernel is "
        "broken, or the model is so sensitive that it needs --bound",
        difference, largest_logit);
  }
  return std::clamp(2 * difference, largest_logit / 64, ceiling);
}

void record(Decoder& decoder, Corpus& corpus, bool compare_with_steps) {
  double largest_logit = 0;
  double difference = 0;
  for (CorpusItem& item : corpus.items) {
    const auto logits = run_greedily(decoder, item, corpus.most_generated);
    for (const TopLogits& top : item.steps)
      largest_logit = std::max<double>(largest_logit, std::abs(top.logits[0]));
    if (compare_with_steps && !corpus.bound)
      difference = std::max(difference, difference_by_steps(decoder, item, logits));
  }
  if (!corpus.bound) corpus.bound = bound_for(largest_logit, difference);
}

Verdict check(Decoder& decoder, const Corpus& corpus, GateMode mode) {
  const auto bound = mode == GateMode::exact ? std::nullopt : std::optional{corpus.bound.value()};
  Verdict verdict;
  for (const CorpusItem& item : corpus.items) {
    decoder.reset();
    decoder.prefill(item.prompt_tokens);
    for (std::size_t step = 0; step < item.generated.size(); ++step, ++verdict.steps) {
      if (step > 0) decoder.step(item.generated[step - 1]);
      const std::string failure = compare(decoder.logits(), item, step, bound, verdict.largest_error);
      if (failure.empty()) continue;
      verdict.failure = fmt::format("prompt {}, step {}: {}", item.id.dump(), step, failure);
      return verdict;
    }
  }
  return verdict;
}

}  // namespace kjit::models
