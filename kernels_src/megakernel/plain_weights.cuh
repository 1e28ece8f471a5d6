// A matrix in bf16, on its way through the ring.
#pragma once

#include "copies.cuh"
#include "plain_slice.cuh"

namespace kjit::device::megakernel {

/// A stage has the upper or the lower rows of a piece. They are not padded, since copies are fastest between
/// whole cache lines.
template <class Spec>
struct PlainWeights : PlainOperands {
  KJIT_CONSTANT int stage_rows = strip_rows / 2;
  KJIT_CONSTANT bool folded = Spec::outputs_per_block <= stage_rows;
  KJIT_CONSTANT int pitch = round_up(2 * smaller(Pass<Spec>::part_inputs, piece_inputs), 128);
  KJIT_CONSTANT int stage_bytes = stage_rows * pitch;

  using Slice = PlainSlice<folded>;

  void load(Block& block, const Pass<Spec>& pass, int index, int piece) const {
    const Strip strip = pass.strip(index);
#pragma unroll 1
    for (int row = 0; row < strip.rows; row += stage_rows) {
      block.filler.fill<stage_bytes>([&](const Stage& stage) {
        const auto [matrix, first_output] = pass.stored(block, strip, piece);
        const int stored_row =
            (matrix * pass.halves + strip.half) * Spec::matrix_outputs + first_output + row;
        const i64 first = i64{stored_row} * pass.part_inputs + pass.in_part(piece) * piece_inputs;
        load_rows<stage_rows, pitch>(stage, static_cast<const u8*>(weight) + 2 * first, 2 * pass.part_inputs,
                                     strip.rows - row,
                                     [&](int /*row*/) { return 2 * pass.inputs_of(piece); });
      });
    }
  }

  static void take(Block& block, const Pass<Spec>& pass, int index, int piece, int lane, Slice* slice) {
#pragma unroll
    for (int half = 0; half < (folded ? 1 : 2); ++half) {
      if (half == 1 && pass.strip(index).rows <= stage_rows) break;
      const TakenStage stage = block.ring.take<stage_bytes>();
      if (pass.has_slice(piece, block.warp))
        read(*slice, half, stage.address + lane % stage_rows * pitch, piece, block.warp, lane);
      block.ring.release(stage);
    }
  }

 private:
  /// Rows start in the same bank, so each takes a run's four blocks in an order of its own.
  static void read(Slice& slice, int half, u32 row, int piece, int warp, int lane) {
    constexpr bool ragged = Pass<Spec>::part_inputs % slice_inputs != 0;
    const int left = Pass<Spec>::inputs_of(piece) - warp * slice_inputs;
#pragma unroll
    for (int run = 0; run < slice_runs; ++run) {
      const int input = run * run_inputs + (lane / 8 ^ lane % 4) * 8;
      auto blocks =
          load_blocks<false>(row + 2 * (warp * slice_inputs + (ragged ? min(input, left - 8) : input)));
#pragma unroll
      for (int bit = 1; bit <= 2; ++bit) {
        const auto before = blocks;
#pragma unroll
        for (int i = 0; i < 4; ++i) blocks[i] = (lane / 4 & bit) != 0 ? before[i ^ bit] : before[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        slice.pair(half, 4 * run + i) = !ragged || run * run_inputs + 8 * i < left ? blocks[i] : 0;
    }
  }
};

}  // namespace kjit::device::megakernel
