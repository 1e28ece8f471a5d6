// What a loader takes of packed weights for one piece, for both the host compiler and NVRTC.
#pragma once

#include "../quant/layout.h"
#include "params.h"

namespace kjit::device::megakernel {

/// A tile's array has a row for each block or group of inputs. A piece takes one strip's part of some rows.
struct Box {
  /// TMA takes no fewer than 16 bytes, so it may take the neighbours' parts too.
  constexpr int width() const { return strip_bytes() < 16 ? row_bytes : strip_bytes(); }
  constexpr int strip_bytes() const { return row_bytes / (int{group_rows} / strip_rows); }
  constexpr int bytes() const { return rows * width(); }
  constexpr int tile_bytes() const { return earlier_bytes + tile_rows * row_bytes + later_bytes; }
  constexpr int room() const { return (bytes() + 127) / 128 * 128; }

  int row_bytes;
  int rows;
  int tile_rows;
  int later_bytes;  // this and the next: of other boxes' arrays, in a tile of the same tensor
  int earlier_bytes;
};

struct PackedBoxes {
  enum : int { words, scales, extras, count };  // the last are zero points, or the rows' own scales

  constexpr PackedBoxes(WeightLayout layout, int inputs) {
    const int taken =
        inputs < piece_inputs ? (inputs + slice_inputs - 1) / slice_inputs * slice_inputs : piece_inputs;
    of[words] = {layout.block_bytes(), taken / block_inputs, (inputs + block_inputs - 1) / block_inputs};
    of[scales] = {layout.scale_row_bytes(), layout.scale_rows(taken), layout.scale_rows(inputs),
                  layout.own_scales_bytes()};
    if (layout.zero_points) of[extras] = {group_rows, layout.groups(taken), layout.groups(inputs)};
    if (layout.own_scales_bytes() > 0)
      of[extras] = {layout.own_scales_bytes(), 1, 1, 0, layout.own_scales_offset(inputs)};
  }

  /// In a stage, which ends at that of `count`.
  constexpr int offset(int array) const { return array == 0 ? 0 : offset(array - 1) + of[array - 1].room(); }
  constexpr int bytes() const { return of[words].bytes() + of[scales].bytes() + of[extras].bytes(); }

  Box of[count]{};
};

}  // namespace kjit::device::megakernel
