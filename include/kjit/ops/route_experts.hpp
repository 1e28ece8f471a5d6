#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// Gives each token its `top_k` best experts, the best first, and their weights. With p the softmax of a
/// token's logits, or their sigmoids, an expert's score is p + bias and its weight is p, in f32. Of equal
/// scores the first wins. A NaN is chosen before all others, so that it shows in the weights.
struct KJIT_API RouteExpertsSpec {
  using Tuning = WarpTuning;

  struct Args {
    ConstTensorView logits{};  ///< [tokens, experts]
    TensorView chosen{};       ///< [tokens, top_k] of i32.
    TensorView weights{};      ///< [tokens, top_k] of f32.
    ConstTensorView bias{};    ///< [experts] of f32, if the spec has `bias`.
    ConstTensorView scales{};  ///< Likewise.
  };

  DType dtype = DType::f32;  ///< Of the logits: bf16, f16 or f32.
  int experts = 0;           ///< Up to 1,024.
  int top_k = 0;             ///< Up to 32.
  bool sigmoid = false;      ///< In place of the softmax.
  bool bias = false;
  bool normalize = false;  ///< A token's weights are divided by their sum.
  double scale = 1;        ///< They are then multiplied by this.

  int groups = 1;      ///< Equal runs of the experts: up to 32.
  int top_groups = 1;  ///< The choice is among the experts of so many of them, the best.
  int group_best = 1;  ///< A group's score is the sum of so many of its best: 1 or 2.
  Tuning tuning{};

  bool scales = false;  ///< Each expert has one more factor for its weight.
};

using RouteExperts = Op<RouteExpertsSpec>;

}  // namespace kjit
