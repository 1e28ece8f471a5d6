#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// y[t] = silu(the sum over i of weight[i] * x[t - width + 1 + i]) for each channel, in f32 and rounded once.
/// However a sequence is cut into calls, it gives the same bits.
struct KJIT_API CausalConvSpec {
  using Tuning = WarpTuning;

  /// Rows must start on 16 bytes.
  struct Args {
    ConstTensorView x{};       ///< [tokens, channels]
    ConstTensorView weight{};  ///< [width, channels]. The last row meets the current token.
    TensorView state{};  ///< [width - 1, channels]: the latest x, oldest first, or zeros. It is updated.
    TensorView y{};      ///< Shaped as x, which it must not overlap.
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int channels = 0;           ///< A multiple of 8.
  int width = 4;              ///< 2 to 8.
  bool silu = true;
  Tuning tuning{};
};

using CausalConv = Op<CausalConvSpec>;

}  // namespace kjit
