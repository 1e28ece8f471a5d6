// A worker's slice of weights in bf16, and its product with the inputs. Its bits do not depend on how the
// weights were kept, or on whether it is `Folded`.
#pragma once

#include "tiles.cuh"

namespace kjit::device::megakernel {

/// With no lower rows it may be folded: their registers then have every other step of 16 inputs.
template <bool Folded>
class PlainSlice {
 public:
  using Operand = InputSlice;

  KJIT_CONSTANT int steps = slice_inputs / 16;

  /// The thread's pair among eight inputs, in the upper eight rows, 0, or the lower ones, 1.
  u32& pair(int half, int eight) {
    return Folded ? matrices_[eight / 4][eight % 2 * 2 + eight / 2 % 2]
                  : matrices_[eight / 2][eight % 2 * 2 + half];
  }

  void set(int step, const MatrixA& operand) { matrices_[step] = operand; }

  void add_product(StripSums& total, const InputSlice& x) const {
#pragma unroll
    for (int tile = 0; tile < token_tiles; ++tile) {
      Array<MatrixC, 2> sums{};
#pragma unroll
      for (int i = 0; i < steps; ++i)
        multiply_add<bf16>(sums[i % 2], matrices_[Folded ? i / 2 : i], as_halves(x[i / 2][tile])[i % 2]);
#pragma unroll
      for (int i = 0; i < (Folded ? 2 : 4); ++i) total[tile][i] += sums[0][i] + sums[1][Folded ? i + 2 : i];
    }
  }

  static void finish(StripSums& /*total*/) {}

 private:
  Array<MatrixA, Folded ? steps / 2 : steps> matrices_{};
};

}  // namespace kjit::device::megakernel
