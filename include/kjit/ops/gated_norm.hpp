#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// y = x * rsqrt(mean(x²) + epsilon) * weight * silu(gate) for each head, in f32 and rounded once.
struct KJIT_API GatedNormSpec {
  using Tuning = WarpTuning;

  /// A tensor of heads is [tokens, heads, head_dim], or has the last two axes merged. Rows must start on 16
  /// bytes.
  struct Args {
    ConstTensorView x{};
    ConstTensorView gate{};
    ConstTensorView weight{};  ///< [head_dim] of f32, if the spec has `normalize`.
    TensorView y{};
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int heads = 0;
  int head_dim = 0;  ///< A multiple of 8, up to 2,048.
  double epsilon = 1e-6;
  bool normalize = true;  ///< If not, x is only gated.
  bool sigmoid = false;   ///< In place of silu.
  Tuning tuning{};

  bool gelu = false;  ///< In place of silu: GELU's tanh form.

  /// As in Mamba-2: the norm is of the gated x, and the weight is [heads * head_dim].
  bool gate_first = false;
};

using GatedNorm = Op<GatedNormSpec>;

}  // namespace kjit
