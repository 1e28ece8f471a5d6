#include "ops/attention/scores.hpp"

#include <algorithm>
#include <limits>

namespace kjit::ops {

std::string soft_cap_snippet(double cap) {
  const auto inverse = static_cast<float>(std::min<double>(1 / cap, std::numeric_limits<float>::max()));
  return fmt::format("{:a}f * tanhf(score * {:a}f)", static_cast<float>(cap), inverse);
}

Config& ScoreSnippets::configure(Config& config) const {
  constexpr std::string_view indices = "int sequence, int head, int query, int key";
  jit::SnippetFunction{.name = "Score",
                       .field = "score",
                       .result = "float",
                       .parameters = fmt::format("float score, {}", indices),
                       .snippet = score.empty() ? "score" : score,
                       .inputs = inputs,
                       .before = soft_cap > 0 ? fmt::format("score = {};", soft_cap_snippet(soft_cap)) : "",
                       .generic_parameters = "auto score, int sequence, int head, int query, auto key"}
      .add_to(config);
  jit::SnippetFunction{"Mask", "mask", "bool", std::string{indices}, mask.empty() ? "true" : mask, inputs}
      .add_to(config);
  return config.set("changes_scores", soft_cap > 0 || !score.empty())
      .set("scores_by_key", jit::mentions(score, "key"))
      .set("masks", !mask.empty())
      .set("masks_by_head", masks_by_head());
}

}  // namespace kjit::ops
