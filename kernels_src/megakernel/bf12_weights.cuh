// A matrix in bf12, on its way through the ring.
#pragma once

#include "../matrix/bf12.cuh"
#include "copies.cuh"
#include "plain_slice.cuh"

namespace kjit::device::megakernel {

/// A stage has half of a piece's units, and then their headers. Larger ones would delay the exchanges.
template <class Spec>
struct Bf12Weights : PlainOperands {
  using Slice = PlainSlice<false>;

  KJIT_CONSTANT int strip_units = Spec::inputs / Bf12::inputs;
  KJIT_CONSTANT int piece_units = piece_inputs / Bf12::inputs;
  KJIT_CONSTANT int slice_units = slice_inputs / Bf12::inputs;
  KJIT_CONSTANT int stage_units = piece_units / 2;
  KJIT_CONSTANT int headers_offset = smaller(stage_units, strip_units) * Bf12::bytes;
  KJIT_CONSTANT int stage_bytes = headers_offset + stage_units * Bf12::header_bytes;

  void load(Block& block, const Pass<Spec>& pass, int index, int piece) const {
    const Strip strip = pass.strip(index);
#pragma unroll 1
    for (int first = 0; first < units_of(piece); first += stage_units) {
      block.filler.fill<stage_bytes>([&](const Stage& stage) {
        const u32 row = strip.half * Spec::matrix_outputs + strip.first_output;
        const u8* start =
            static_cast<const u8*>(weight) + i64{row / strip_rows} * Bf12::strip_bytes(strip_units);
        const int unit = piece * piece_units + first;
        const int count = min(units_of(piece) - first, stage_units);
        load_rows<2, headers_offset>(
            stage, start + unit * Bf12::bytes, (strip_units - unit) * Bf12::bytes + unit * Bf12::header_bytes,
            2, [count](int run) { return count * (run == 0 ? Bf12::bytes : Bf12::header_bytes); });
      });
    }
  }

  static void take(Block& block, const Pass<Spec>& /*pass*/, int /*index*/, int piece, int lane,
                   Slice* slice) {
    const int own = block.warp * slice_units;
    const bool has_two = units_of(piece) > stage_units;
    if (has_two && own >= stage_units) block.ring.release(block.ring.take<stage_bytes>());
    const TakenStage stage = block.ring.take<stage_bytes>();
#pragma unroll
    for (int i = 0; i < slice_units; ++i) {
      Bf12Bytes unit{};
      const int place = own % stage_units + i;
      if (own + i < units_of(piece))
        unit = {shared_pointer(stage.address + place * Bf12::bytes),
                shared_pointer(stage.address + headers_offset + place * Bf12::header_bytes), lane};
#pragma unroll
      for (int step = 0; step < 4; ++step) slice->set(4 * i + step, unit.operand(step));
    }
    block.ring.release(stage);
    if (has_two && own < stage_units) block.ring.release(block.ring.take<stage_bytes>());
  }

 private:
  static int units_of(int piece) { return Pass<Spec>::inputs_of(piece) / Bf12::inputs; }
};

}  // namespace kjit::device::megakernel
