// Which part of a phase's work falls to a block, for both the host compiler and NVRTC.
#pragma once

namespace kjit::device::megakernel {

/// A run of items. It may be empty.
struct Share {
  /// Equal runs, each a multiple of `unit`, but for the last.
  static constexpr int size_for(int items, int takers, int unit) {
    return (items + takers * unit - 1) / (takers * unit) * unit;
  }

  static constexpr Share of(int items, int size, int taker) {
    const int left = items - taker * size;
    return {taker * size, left < 0 ? 0 : left < size ? left : size};
  }

  int first;
  int count;
};

/// How the tiles of keys that a token sees are cut into runs, for up to so many `takers`.
struct KeySplit {
  /// Up to `whole_tiles` stay together, which spares merging them.
  constexpr KeySplit(int tiles, int takers, int least_tiles, int whole_tiles) {
    const int even = Share::size_for(tiles, takers, 1);
    size = tiles <= whole_tiles ? whole_tiles : even < least_tiles ? least_tiles : even;
    runs = (tiles + size - 1) / size;
  }

  int size = 0;
  int runs = 0;
};

}  // namespace kjit::device::megakernel
