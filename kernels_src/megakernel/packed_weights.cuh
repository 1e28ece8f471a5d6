// A quantised matrix, as `quant_linear` keeps it, on its way through the ring.
#pragma once

#include "copies.cuh"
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
      const Stage own_stage{hopper ? stage.address : own_chunk(stage, fresh_lane()), stage.full};
      if (!hopper || elected()) {
#pragma unroll
        for (int i = 0; i < Spec::stage_pieces; ++i) {
          if (!pass.has_strip(first_strip + i % strips)) break;
          const Strip strip = pass.strip(first_strip + i % strips);
          const int piece = first_piece + i / strips;
          const auto [matrix, first_output] = pass.stored(block, strip, piece);
          const Piece own{own_stage, i * piece_bytes,
                          matrix * matrix_rows + place_of({first_output, strip.half}), pass.in_part(piece)};
          load_box<PackedBoxes::words>(block, own);
          load_box<PackedBoxes::scales>(block, own);
          if (Slice::boxes().of[PackedBoxes::extras].rows > 0) load_box<PackedBoxes::extras>(block, own);
          bytes += Slice::boxes().bytes();
        }
      }
      __syncwarp();
      if constexpr (hopper) {
        stage.full.arrive_expecting(bytes);
      } else {
        stage.full.arrive_after_copies();
      }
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
#if KJIT_HOPPER
    piece.stage.load(piece.offset + offset, block.p.maps[first_map + Which],
                     {first_word, first_row, tile, places[Which]}, Eviction{true});
#else
    const u8* first = block.p.weights + i64{places[Which]} * place_bytes + i64{tile} * box.tile_bytes() +
                      (box.earlier_bytes + first_row * box.row_bytes + 4 * first_word);
    if constexpr (box.rows > 0)
      copy_box<box.rows, box.width(), box.row_bytes>(
          piece.stage.address + piece.offset + offset, first,
          box.tile_rows % box.rows == 0 ? box.rows : box.tile_rows - first_row, fresh_lane());
#endif
  }
};

}  // namespace kjit::device::megakernel
