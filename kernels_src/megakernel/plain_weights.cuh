// A matrix in bf16, on its way through the ring.
#pragma once

#include "tiles.cuh"

namespace kjit::device::megakernel {

/// A worker's slice of a piece. A thread has eight neighbouring inputs of each run, as it has of the tokens.
template <class Spec>
class PlainSlice {
 public:
  /// With no lower rows, their registers have the second half of each run.
  KJIT_CONSTANT bool folded = Spec::outputs_per_block <= strip_rows / 2;

  using Operand = InputSlice;

  /// The thread's row among the upper eight, 0, or the lower ones, 1.
  void read(int half, const u8* row, int piece, int warp, int lane) {
    // Rows start in the same bank, so odd ones take each two runs the other way round.
    const bool odd = lane / 4 % 2 != 0;
    const auto chunk = [&](int run) {
      const int input = warp * slice_inputs + (run ^ odd) * run_inputs + lane % 4 * 8;
      // Past a row's end may lie NaN, which zeros in the inputs would not cancel.
      const int last = Pass<Spec>::inputs_of(piece) - 8;
      return *reinterpret_cast<const Chunk<bf16>*>(
          row + 2 * (Pass<Spec>::part_inputs % slice_inputs == 0 ? input : min(input, last)));
    };
    const Chunk<bf16> chunks[] = {chunk(0), chunk(1), chunk(2), chunk(3)};
#pragma unroll
    for (int i = 0; i < 4 * slice_runs; ++i) {
      u32& pair = folded ? matrices_[i / 4][i % 2 * 2 + i / 2 % 2] : matrices_[i / 2][i % 2 * 2 + half];
      pair = odd ? chunks[i / 4 ^ 1].words[i % 4] : chunks[i / 4].words[i % 4];
    }
  }

  void add_product(StripSums& total, const InputSlice& x) const {
#pragma unroll
    for (int tile = 0; tile < token_tiles; ++tile) {
      Array<MatrixC, 2> sums{};
#pragma unroll
      for (int i = 0; i < 2 * slice_runs; ++i)
        multiply_add<bf16>(sums[folded ? i % 2 : 0], matrices_[folded ? i / 2 : i],
                           as_halves(x[i / 2][tile])[i % 2]);
      add_scaled(total[tile], folded ? MatrixC{sums[0][0] + sums[1][2], sums[0][1] + sums[1][3]} : sums[0], 1,
                 1);
    }
  }

  static void finish(StripSums& /*total*/) {}

 private:
  Array<MatrixA, folded ? slice_runs : 2 * slice_runs> matrices_{};
};

/// A stage has the upper or the lower rows of a piece. They are not padded, since copies are fastest between
/// whole cache lines.
template <class Spec>
struct PlainWeights : PlainOperands {
  using Slice = PlainSlice<Spec>;

  KJIT_CONSTANT int stage_rows = strip_rows / 2;
  KJIT_CONSTANT int pitch = round_up(2 * smaller(Pass<Spec>::part_inputs, piece_inputs), 128);
  KJIT_CONSTANT int stage_bytes = stage_rows * pitch;

  /// A loader's thread for each row.
  void load(Block& block, const Pass<Spec>& pass, int index, int piece) const {
    const Strip strip = pass.strip(index);
    const int lane = fresh_lane();
#pragma unroll 1
    for (int row = lane; row - lane < strip.rows; row += stage_rows) {
      block.filler.fill<stage_bytes>([&](const Stage& stage) {
        const int bytes = lane < stage_rows && row < strip.rows ? 2 * pass.inputs_of(piece) : 0;
        const auto [matrix, first_output] = pass.stored(block, strip, piece);
        const int stored_row =
            (matrix * pass.halves + strip.half) * Spec::matrix_outputs + first_output + row;
        const i64 first = i64{stored_row} * pass.part_inputs + pass.in_part(piece) * piece_inputs;
        stage.full.arrive_expecting(bytes);
        if (bytes > 0)
          stage.load_bytes(lane * pitch, static_cast<const u8*>(weight) + 2 * first, bytes, Eviction{true});
      });
    }
  }

  static void take(Block& block, const Pass<Spec>& pass, int index, int piece, int lane, Slice* slice) {
    const bool both = !Slice::folded && pass.strip(index).rows > stage_rows;
    const TakenStage upper = block.ring.take<stage_bytes>();
    const TakenStage lower = both ? block.ring.take<stage_bytes>() : upper;
#pragma unroll
    for (int half = 0; half < (Slice::folded ? 1 : 2); ++half) {
      const u8* row = shared_pointer((half == 0 ? upper : lower).address) + lane / 4 * pitch;
      if (pass.has_slice(piece, block.warp)) slice->read(half, row, piece, block.warp, lane);
    }
    block.ring.release(upper);
    if (both) block.ring.release(lower);
  }
};

}  // namespace kjit::device::megakernel
