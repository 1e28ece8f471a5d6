#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// Gated DeltaNet's recurrence. For each token and value head, with q and k normalised to lengths of
/// 1 / sqrt(key_dim) and 1, α = exp(-exp(a_log) softplus(a + dt_bias)) and β = sigmoid(b):
///
///     S ← α S;   S ← S + k β (v - Sᵀk)ᵀ;   output = Sᵀq
///
/// Value head h takes the q and k of key head h / group. A few tokens go one by one in f32; more go in chunks
/// on tensor cores, with 16 bits of precision. A sequence's bits never depend on its batch.
struct KJIT_API DeltaRuleSpec {
  using Tuning = WarpTuning;

  /// A tensor of heads is [tokens, heads, dim], or has the last two axes merged. Its rows, and the state's,
  /// must start on 16 bytes.
  struct Args {
    ConstTensorView query{};
    ConstTensorView key{};
    ConstTensorView value{};
    ConstTensorView a{};        ///< [tokens, value_heads]
    ConstTensorView b{};        ///< Likewise.
    ConstTensorView a_log{};    ///< [value_heads] of f32.
    ConstTensorView dt_bias{};  ///< Likewise.
    TensorView state{};         ///< [value_heads, key_dim, value_dim] of f32, at first zeros. It is updated.
    TensorView output{};        ///< Shaped as the value.
    TensorView workspace{};     ///< `workspace_bytes` of u8. Without it, `execute` takes one from the pool.
    ConstTensorView offsets{};  ///< These four are as for CausalConvSpec.
    ConstTensorView slots{};
    ConstTensorView keep{};  ///< The tokens after these go one by one.
    ConstTensorView snapshots{};
  };

  DType dtype = DType::bf16;  ///< bf16 alone, since the state passes through it and f16 lacks the range.
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;    ///< A multiple of 16, up to 256.
  int value_dim = 0;  ///< A multiple of 16, up to 1,024.
  Tuning tuning{};

  /// Only whole chunks of 32 go on tensor cores. The bits then also stay the same when a sequence is cut into
  /// calls at multiples of 32, or anywhere after the last of those.
  bool batch_invariant = false;
};

using DeltaRule = Op<DeltaRuleSpec>;

}  // namespace kjit
