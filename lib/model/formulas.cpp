#include "model/formulas.hpp"

#include <cmath>
#include <numbers>

#include "ops/attention/scores.hpp"
#include "ops/matrix/epilogue.hpp"

namespace kjit::models {

Gate Gate::silu() {
  return {std::string{ops::swiglu_snippet},
          [](float gate, float up) { return gate * (1 / (1 + std::exp(-gate))) * up; }};
}

Gate Gate::gelu_tanh() {
  return {std::string{ops::geglu_snippet}, [](float x, float up) {
            return x / 2 *
                   (1 + std::tanh(std::sqrt(2 / std::numbers::pi_v<float>) * (x + 0.044715F * x * x * x))) *
                   up;
          }};
}

void Gate::add_to(Config& config, std::string_view name) const {
  if (*this) jit::SnippetFunction{name, "gate", "float", "float gate, float up", snippet}.add_to(config);
}

ScoreChange ScoreChange::soft_cap(double cap) {
  if (cap == 0) return {};
  return {ops::soft_cap_snippet(cap),
          [cap = static_cast<float>(cap)](float score) { return cap * std::tanh(score / cap); }};
}

Config& ScoreChange::add_to(Config& config) const {
  jit::SnippetFunction{"Score", "score", "float", "float score", *this ? snippet : "score"}.add_to(config);
  return config.set("changes_scores", !snippet.empty());
}

}  // namespace kjit::models
