// How a loader's warp fills a stage: by TMA on Hopper, and elsewhere with 16 bytes a thread at a time.
#pragma once

#include "block.cuh"

namespace kjit::device::megakernel {

KJIT_CONSTANT int warp_bytes = 16 * warp_size;
KJIT_CONSTANT int turn_bytes = 4 * warp_bytes;  // of a loop

/// The thread's first 16 bytes of a stage. See `copy_async_once` for the shuffle.
inline u32 own_chunk(const Stage& stage, int lane) {
  return __shfl_sync(all_lanes, stage.address + 16 * lane, lane);
}

/// All of a stage: the first `bytes(row)` of some rows, which are `Pitch` apart there.
template <int MostRows, int Pitch, class Bytes>
void load_rows(const Stage& stage, const u8* first, i64 stride, int rows, const Bytes& bytes) {
  const int lane = fresh_lane();
  if constexpr (hopper) {
    const int own = lane < min(rows, MostRows) ? bytes(lane) : 0;
    stage.full.arrive_expecting(own);
    if (own > 0) stage.load_bytes(lane * Pitch, first + lane * stride, own, Eviction{true});
  } else {
    const u32 to = own_chunk(stage, lane);
#pragma unroll
    for (int row = 0; row < MostRows; ++row) {
      if (row >= rows) break;
      const u8* from = first + row * stride + 16 * lane;
      u32 place = to + row * Pitch;
      const u32 end = stage.address + row * Pitch + bytes(row);
#pragma unroll 1
      do {
#pragma unroll
        for (int done = 0; done < smaller(Pitch, turn_bytes); done += warp_bytes) {
          if (place + done < end) copy_async_once(place + done, from + done, true);
        }
        from += turn_bytes;
      } while (Pitch > turn_bytes && (place += turn_bytes) < end);
    }
    stage.full.arrive_after_copies();
  }
}

/// What TMA would make of a box: its rows lie end to end, and those past the first `present` are zeros.
template <int Rows, int Width, int Stride>
void copy_box(u32 own_place, const u8* first, int present, int lane) {
#pragma unroll
  for (int done = 0; done < Rows * Width; done += warp_bytes) {
    const u32 byte = done + 16 * lane;
    const bool exists = byte / Width < present;
    if (byte < Rows * Width)
      copy_async_once(own_place + done, first + (exists ? byte / Width * Stride + byte % Width : 0), exists);
  }
}

}  // namespace kjit::device::megakernel
