#include "model/formulas.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/format.h>

#include "ops/attention/scores.hpp"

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

Gate Gate::clamped_silu() {
  return {
      "const float low = fminf(gate, 7.f); return low * sigmoid(1.702f * low) * (fminf(fmaxf(up, -7.f), 7.f) "
      "+ 1);",
      [](float gate, float up) {
        const float low = std::min(gate, 7.0F);
        return low / (1 + std::exp(-1.702F * low)) * (std::clamp(up, -7.0F, 7.0F) + 1);
      }};
}

ValueChange ValueChange::times(double factor) {
  if (factor == 1) return {};
  const auto narrow = static_cast<float>(factor);
  return {fmt::format("value * {:a}f", narrow), [narrow](float value) { return value * narrow; }};
}

ValueChange ValueChange::squared_relu() {
  return {"value < 0 ? 0.f : value * value", [](float value) { return value < 0 ? 0 : value * value; }};
}

void ValueChange::add_to(Config& config) const {
  jit::SnippetFunction{"Change", "change", "float", "float value", *this ? snippet : "value"}.add_to(config);
}

ScoreChange ScoreChange::times(double factor) {
  if (factor == 1) return {};
  const auto narrow = static_cast<float>(factor);
  return {fmt::format("score * {:a}f", narrow), ValueChange::times(factor).reference};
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
