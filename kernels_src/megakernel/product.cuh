// A stage of weights times a vector, on tensor cores. Each worker takes 128 of the stage's columns.
//
// Rows lie in the stage as they do in memory, so a column of eight would fall in one bank. Each row therefore
// starts on another 16 bytes of its run. The right-hand side has each such piece of the vector in a column of
// its own, and a thread keeps just the results in which a piece of a row has met the right one.
#pragma once

#include "../common/mma.cuh"
#include "block.cuh"

namespace kjit::device::megakernel {

template <class Shape>
class StageProduct {
  KJIT_CONSTANT int columns = stage_columns / workers;
  KJIT_CONSTANT bool ragged = Shape::inputs % columns != 0;

 public:
  /// Moves the ring's next stage into registers.
  void take(Block& block, int lane, int strip) {
    const TakenStage stage = block.ring.take();
    const int width = Shape::width_of(strip);
    const int row = lane % 8;
    const int first = block.warp * columns + lane / 16 * 64;
    if (Shape::inputs % stage_columns == 0 || block.warp * columns < width) {
#pragma unroll
      for (int i = 0; i < weights_.size; ++i) {
        const int column = first + ((2 * i + lane / 8 % 2) ^ row) * 8;
        // Past a row's end may lie NaN, which zeros in the vector would not cancel.
        weights_[i] = load_blocks<false>(
            stage.address + 2 * (row * stage_columns + (ragged ? min(column, width - 8) : column)));
      }
    }
    block.ring.release(stage.index);
  }

  /// This thread's part of row `quad()`.
  float times_inputs(const Block& block, int lane, int strip) const {
    const u32* pairs = reinterpret_cast<const u32*>(block.inputs()) + strip * Shape::strip_columns / 2;
    MatrixB vector;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = block.warp * columns + half * 64 + 2 * lane;
      vector[half] =
          Shape::inputs % stage_columns == 0 || column < Shape::width_of(strip) ? pairs[column / 2] : 0;
    }
    float own = 0;
#pragma unroll
    for (int i = 0; i < weights_.size; ++i) {
      MatrixC all{};
      multiply_add<bf16>(all, weights_[i], vector);
      const float matched = quad() % 2 == 0 ? all[0] + all[3] : all[1] + all[2];
      own = i == (quad_lane() ^ quad() / 2) ? matched : own;
    }
    return Shape::inputs % stage_columns == 0 || block.warp * columns < Shape::width_of(strip) ? own : 0;
  }

 private:
  Array<MatrixA, 4> weights_{};
};

}  // namespace kjit::device::megakernel
