// What attention does to its scores, as snippets.
#pragma once

#include "ops/snippets.hpp"

namespace kjit::ops {

/// An expression in `score`.
std::string soft_cap_snippet(double cap);

struct ScoreSnippets {
  static ScoreSnippets of(const auto& spec) { return {spec.soft_cap, spec.inputs, spec.score, spec.mask}; }

  /// `Score` and `Mask`, and what the kernels know of them.
  Config& configure(Config& config) const;

  bool masks_by_head() const { return jit::mentions(mask, "head"); }

  double soft_cap = 0;
  TensorTypes inputs{};
  std::string score{};
  std::string mask{};
};

}  // namespace kjit::ops
