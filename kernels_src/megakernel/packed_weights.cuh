// A quantised matrix, as `quant_linear` keeps it, on its way through the ring.
#pragma once

#include "packed_slice.cuh"

namespace kjit::device::megakernel {

/// A stage has the words, scales and zero points of a few pieces: one of each strip, or neighbours in a lone
/// one.
template <class Spec>
struct PackedWeights : PackedOperands {
  using Slice = PackedSlice<Spec>;

  KJIT_CONSTANT int piece_bytes = Slice::boxes().offset(PackedBoxes::count);
  KJIT_CONSTANT int stage_bytes = Spec::stage_pieces * piece_bytes;

  void load(Block& block, const Pass<Spec>& pass, int first_strip, int first_piece) const {
    block.filler.fill<stage_bytes>([&](const Stage& stage) {
      int bytes = 0;
      if (elected()) {
#pragma unroll
        for (int i = 0; i < Spec::stage_pieces; ++i) {
          if (!pass.has_strip(first_strip + i % strips)) break;
          const Strip strip = pass.strip(first_strip + i % strips);
          const int piece = first_piece + i / strips;
          const auto [matrix, first_output] = pass.stored(block, strip, piece);
          const Piece own{stage, i * piece_bytes, matrix * matrix_rows + place_of({first_output, strip.half}),
                          pass.in_part(piece)};
          load_box<PackedBoxes::words>(block, own);
          load_box<PackedBoxes::scales>(block, own);
          if (Slice::boxes().of[PackedBoxes::extras].rows > 0) load_box<PackedBoxes::extras>(block, own);
          bytes += Slice::boxes().bytes();
        }
      }
      __syncwarp();
      stage.full.arrive_expecting(bytes);
    });
  }

  static void take(Block& block, const Pass<Spec>& pass, int first_strip, int first_piece, int lane,
                   Slice* slices) {
    const TakenStage stage = block.ring.take<stage_bytes>();
#pragma unroll
    for (int i = 0; i < Spec::stage_pieces; ++i) {
      const int piece = first_piece + i / strips;
      if (pass.has_slice(piece, block.warp))
        slices[i].read(shared_pointer(stage.address + i * piece_bytes),
                       in_tile(place_of(pass.strip(first_strip + i % strips))), piece, block.warp, lane);
    }
    block.ring.release(stage);
  }

 private:
  KJIT_CONSTANT int strips = Pass<Spec>::strips;
  KJIT_CONSTANT u32 matrix_rows = round_up(Spec::matrix_outputs * Pass<Spec>::halves, group_rows);

  /// Among the rows of all tiles.
  static u32 place_of(Strip strip) {
    return Spec::gated ? RowOrder::gated_place(strip.first_output, strip.half) : strip.first_output;
  }

  static int in_tile(u32 place) { return place % group_rows / strip_rows; }

  struct Piece {
    const Stage& stage;
    int offset;
    u32 place;
    int number;
  };

  template <int Which>
  void load_box(const Block& block, const Piece& piece) const {
    constexpr Box box = Slice::boxes().of[Which];
    constexpr int offset = Slice::boxes().offset(Which);
    const int first_word = box.width() == box.row_bytes ? 0 : in_tile(piece.place) * (box.width() / 4);
    const int first_row = box.tile_rows == 1 ? 0 : piece.number * box.rows;
    const int tile = piece.place / group_rows;
    piece.stage.load(piece.offset + offset, block.p.maps[first_map + Which],
                     {first_word, first_row, tile, places[Which]}, Eviction{true});
  }
};

}  // namespace kjit::device::megakernel
