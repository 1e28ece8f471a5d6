#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// y[t] = silu(the sum over i of weight[i] * x[t - width + 1 + i]) for each channel, in f32 and rounded once.
/// However a sequence is cut into calls, and whatever shares its batch, it gives the same bits.
struct KJIT_API CausalConvSpec {
  using Tuning = WarpTuning;

  /// Rows must start on 16 bytes.
  struct Args {
    ConstTensorView x{};       ///< [tokens, channels]
    ConstTensorView weight{};  ///< [width, channels]. The last row meets the current token.
    TensorView state{};  ///< [width - 1, channels]: the latest x, oldest first, or zeros. It is updated.
    TensorView y{};      ///< Shaped as x, which it must not overlap.
    /// For a batch: [batch + 1] of i32 or i64, each sequence's first token and then the last one's end. The
    /// state then has a first axis of slots. A token of no sequence is not written.
    ConstTensorView offsets{};
    /// Optional for a batch: [batch] of i32 or i64, all different; by default 0, 1 and so on. A sequence
    /// whose slot is outside the state, such as -1, is skipped.
    ConstTensorView slots{};
    /// Optional: [batch], or [1], of i32 or i64. Each state is left as it was after so many of the sequence's
    /// tokens.
    ConstTensorView keep{};
    /// Optional for a batch with `keep`: [tokens] of i32 or i64. The state after each later token goes to
    /// that slot, unless it is -1. It may be the sequence's own, and no other's.
    ConstTensorView snapshots{};
    ConstTensorView bias{};  ///< [channels], if the spec has `bias`.
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int channels = 0;           ///< A multiple of 8.
  int width = 4;              ///< 2 to 8.
  bool silu = true;
  Tuning tuning{};
  bool bias = false;  ///< It is added to the sum.
};

using CausalConv = Op<CausalConvSpec>;

}  // namespace kjit
