#pragma once

#include <optional>

#include <kjit/ops/op.hpp>

namespace kjit {

/// What a normalised value is multiplied by: w, 1 + w, or nothing.
enum class NormWeight { plain, one_plus, none };

/// y = x * rsqrt(mean(x²) + epsilon) * w over the last axis, computed in f32 and rounded once.
/// The order of summation depends on `hidden` and `dtype` alone, so tuning never changes a bit.
struct KJIT_API RmsNormSpec {
  struct Tuning {
    std::optional<int> threads_per_row{};  ///< A power of two, at most the block's threads.
    std::optional<int> warps{};            ///< In a block: a power of two up to 32.
  };

  /// In the spec's dtype, unless it has `fp8`.
  struct Args {
    ConstTensorView x{};            ///< [..., hidden]
    ConstTensorView weight{};       ///< [hidden], unless the spec's weight is `none`.
    TensorView y{};                 ///< Shaped as x.
    ConstTensorView residual{};     ///< Shaped as x, if the spec has `residual`.
    TensorView sum{};               ///< Likewise. It may be `residual` or `x` itself.
    ConstTensorView post_weight{};  ///< As `weight`, if the spec has `post_norm`.
    TensorView scales{};            ///< If the spec has `fp8`: [groups, rows rounded up to 4] of f32.
    ConstTensorView sum_scale{};    ///< [1] of f32, if the spec has `scaled_sum`.
  };

  DType dtype = DType::bf16;
  int hidden = 0;  ///< 1 to 32,768.
  double epsilon = 1e-6;
  NormWeight weight = NormWeight::plain;
  bool residual = false;  ///< Stores x + residual, rounded, as `sum`, and normalises that.
  Tuning tuning{};

  /// With `residual`: x, a layer's output, is itself normalised with `post_weight` and rounded before it is
  /// added.
  bool post_norm = false;

  /// y is then rounded again, to e4m3, as QuantLinearSpec's FP8 activations are. Rows must start on 16 bytes.
  bool fp8 = false;
  int group_size = 0;  ///< With `fp8`, the elements to a scale: 128, or 0 for a whole row.

  bool scaled_sum = false;  ///< With `residual`: the sum is multiplied by `sum_scale`, and rounded again.
};

using RmsNorm = Op<RmsNormSpec>;

}  // namespace kjit
