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

/// The tiles of one KV head's keys that a block attends to.
struct KeyShare {
  /// The last blocks are served first, since they have the fewest weights to load.
  constexpr KeyShare(int all_tiles, int least_tiles, int kv_heads, int blocks, int block)
      : head{(blocks - 1 - block) % kv_heads}, split{(blocks - 1 - block) / kv_heads} {
    const int even = Share::size_for(all_tiles, blocks / kv_heads, 1);
    const int size = even < least_tiles ? least_tiles : even;
    splits = (all_tiles + size - 1) / size;
    tiles = Share::of(all_tiles, size, split);
  }

  constexpr bool has_latest() const { return split == splits - 1; }

  int head;
  int split;
  int splits = 0;
  Share tiles{};
};

}  // namespace kjit::device::megakernel
