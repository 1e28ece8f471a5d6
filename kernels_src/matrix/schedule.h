// How a matrix product is cut into tiles and steps, for both the host compiler and NVRTC.
//
// A product is C = A Bᵀ. A group of four warps holds 64 rows of C by `width` columns. It is C's rows that
// lie side by side in memory, so in a linear layer they are the features, and the columns are the tokens.
#pragma once

#include "../common/divisor.h"
#include "../common/ragged.h"

namespace kjit::device {

enum : int {
  group_threads = 128,
  group_rows = 64,
  panel_columns = 64,     // operands arrive in panels of this many 16-bit columns,
  panel_row_bytes = 128,  // which is what the swizzle spans
  fragment_columns = 8,
  widest_product = 256,  // that one wgmma makes
  max_stages = 24,
  pass_columns = 32,             // results leave through shared memory, this many columns at a time
  pass_stride = group_rows + 4,  // in floats; the padding spreads a fragment over all banks
  barrier_bytes = 512,
};

/// The tile widths that a kernel has code for, in ascending order.
template <int... Columns>
struct Widths {};

template <int... First, int... Second>
constexpr Widths<First..., Second...> operator+(Widths<First...> /*first*/, Widths<Second...> /*second*/) {
  return {};
}

/// A tensor and the box that one copy takes of it, in the form that Hopper's TMA reads.
struct alignas(64) TensorMap {
  unsigned long long bits[16];
};

/// A 16-bit operand in global memory, whose rows start on 16 bytes.
struct Matrix {
  TensorMap tensor_map;  // the rest again
  const void* data;
  long long stride;
  int rows;
  int columns;
  int panel_rows;
};

/// A tile's place, counted in tiles.
struct Tile {
  int down;
  int across;
};

/// Tiles across are taken in bands, each finished before the next is begun, so that operands stay in L2.
struct Bands {
  enum : int { size = 8 };

  Bands() = default;
  constexpr explicit Bands(int count) : tiles{count}, last{(count - 1) % size + 1} {}

  int tiles;
  Divisor last;  // the tiles in the last band
};

struct Schedule {
  int groups;  // of warps that multiply, one below the other
  int width;
  int stages;
  int stage_bytes;
  int steps;       // along the shared dimension; a step fills a stage
  Divisor splits;  // blocks of a cluster that share out one tile's steps
  int paired;      // 1 if two blocks of a cluster take tiles one below the other, and share what they load
  Divisor down;    // tiles, or pairs of them
  Bands across;
  int span;  // of a layer's tokens in a tile, whose other columns are neither loaded nor stored

  constexpr int cluster() const { return splits << paired; }
  constexpr int jobs() const { return down * across.tiles; }
  constexpr int blocks() const { return jobs() * cluster(); }  // if all jobs ran at once

  /// As far as L2 can tell: large ones would be gone by the next band, and only push x out.
  constexpr bool reads_weights_once(long long bytes) const {
    return across.tiles <= Bands::size || bytes > 24 << 20;
  }

  constexpr Tile tile(int job, int rank) const {
    const int first = job / Bands::size / down * Bands::size;
    const int within = job - first * down;
    const bool whole = first + Bands::size <= across.tiles;
    const int row = whole ? within / Bands::size : within / across.last;
    return {(row << paired) + (rank & paired), first + within - row * (whole ? Bands::size : +across.last)};
  }

  constexpr Range tokens_of(Tile tile, int tokens) const {
    const int first = tile.across * span;
    return {first, clamped(tokens, first, first + span)};
  }

  constexpr Range steps_of(int rank) const {
    const int split = rank >> paired;
    return {steps * split / splits, steps * (split + 1) / splits};
  }

  /// How many fragments of a split tile one block sums and stores, at most.
  constexpr int share() const { return (width / fragment_columns + splits - 1) / splits; }

  constexpr Range fragments_of(int rank) const {
    const int all = width / fragment_columns;
    const auto start = [&](int of) { return of * share() < all ? of * share() : all; };
    return {start(rank >> paired), start((rank >> paired) + 1)};
  }

  // Shared memory holds barriers, a pass for each group, the stages, and the sums that other blocks send.
  static constexpr int ring_offset(int group_count) {
    return (barrier_bytes + group_count * pass_columns * pass_stride * 4 + 1023) / 1024 * 1024;
  }
  constexpr int inbox_offset() const { return ring_offset(groups) + stages * stage_bytes; }
  constexpr int inbox_bytes(int fragments) const {
    return (splits - 1) * fragments * groups * group_threads * 16;
  }
  constexpr int shared_bytes() const { return inbox_offset() + inbox_bytes(share()); }
};

}  // namespace kjit::device
