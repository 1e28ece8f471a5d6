#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// Mamba-2's recurrence. For each token and head, with t = softplus(dt + dt_bias):
///
///     S ← exp(-t exp(a_log)) S + t x bᵀ;   y = S c + d x
///
/// Head h takes the b and c of group h / (heads / groups). A few tokens go one by one in f32; more go in
/// chunks on tensor cores, with 16 bits of precision. A sequence's bits never depend on its batch.
struct KJIT_API Mamba2Spec {
  using Tuning = WarpTuning;

  /// A tensor of heads or groups may have its last two axes merged. Its rows, and the state's, must start on
  /// 16 bytes.
  struct Args {
    ConstTensorView x{};        ///< [tokens, heads, head_dim]
    ConstTensorView b{};        ///< [tokens, groups, state_dim]
    ConstTensorView c{};        ///< Likewise.
    ConstTensorView dt{};       ///< [tokens, heads]
    ConstTensorView a_log{};    ///< [heads] of f32.
    ConstTensorView dt_bias{};  ///< Likewise.
    ConstTensorView d{};        ///< Likewise.
    TensorView state{};         ///< [heads, head_dim, state_dim] of f32, at first zeros. It is updated.
    TensorView y{};             ///< Shaped as x.
    ConstTensorView offsets{};  ///< These four are as for CausalConvSpec.
    ConstTensorView slots{};
    ConstTensorView keep{};  ///< The tokens after these go one by one.
    ConstTensorView snapshots{};
  };

  DType dtype = DType::bf16;  ///< bf16 alone, since the state passes through it and f16 lacks the range.
  int heads = 0;
  int groups = 0;
  int head_dim = 0;   ///< A multiple of 16, up to 1,024.
  int state_dim = 0;  ///< A multiple of 16, up to 256.
  Tuning tuning{};
  bool batch_invariant = false;  ///< As for DeltaRuleSpec.
};

using Mamba2 = Op<Mamba2Spec>;

}  // namespace kjit
