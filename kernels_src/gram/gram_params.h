#pragma once

#include "../matrix/schedule.h"

namespace kjit::device {

enum : int {
  gram_tile = 128,
  gram_step_rows = 64,
  gram_split_rows = 16,     // f32 becomes this many rows of leading parts, then as many of the remainders
  gram_strip_columns = 32,  // what one block of gram_prepare takes,
  gram_strip_rows = 512,    // and how many rows, unless it must see whole columns to scale them
  gram_prepare_threads = 1024,
  gram_block_size = 32,  // gram_expand's square
};

/// Where H[row][0] would lie in the packed triangle; the row starts `row` elements later.
constexpr long long packed_row(long long row, long long columns) { return row * (2 * columns - row - 1) / 2; }

/// The upper triangle of `side` x `side` tiles, folded into a rectangle: its lower rows, turned about, fill
/// the corner that its upper rows leave.
struct FoldedTriangle {
  int side;

  constexpr int down() const { return (side + 1) / 2; }
  constexpr int across() const { return side | 1; }

  constexpr Tile unfold(Tile tile) const {
    const int shift = across() - side;
    if (tile.across >= tile.down + shift) return {tile.down, tile.across - shift};
    return {side - tile.down - shift, side - 1 - tile.across};
  }
};

struct GramParams {
  Matrix x;
  Schedule schedule;
  float* packed;
  const float* scales;  // for f32: what each column of `x` is to be multiplied by
};

struct GramPrepareParams {
  const void* x;
  long long x_stride;
  void* prepared;
  long long prepared_stride;
  float* scales;
  int rows;
};

}  // namespace kjit::device
