// The keys, or the values, that a warp takes at a time, in shared memory.
#pragma once

#include "../common/types.cuh"

namespace kjit::device {

KJIT_CONSTANT int tile_keys = 16;

/// A place in a tile, laid out so that a column of 8 rows lies in different banks. Rows of whole cache lines
/// are swizzled, since a copy is fastest between aligned lines. Others are padded.
template <class Config>
class TilePlace {
  KJIT_CONSTANT bool swizzled = Config::row_pitch % 128 == 0;

 public:
  TilePlace(int row, int byte)
      : offset_{static_cast<u32>(row * Config::row_pitch + (swizzled ? byte ^ row % 8 * 16 : byte))} {}

  /// Its address in `tile`, moved by rows and bytes that have no bit in common with its own.
  u32 in(u32 tile, int rows, int bytes) const {
    if (!swizzled) return tile + offset_ + rows * Config::row_pitch + bytes;
    return ((tile + offset_) ^ (rows % 8 * 16) ^ (bytes % 128)) + rows * Config::row_pitch +
           bytes / 128 * 128;
  }

 private:
  u32 offset_;
};

}  // namespace kjit::device
