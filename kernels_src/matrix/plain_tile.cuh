// A tile's product with 16-bit weights.
#pragma once

#include "linear_params.h"
#include "sums.cuh"

namespace kjit::device {

/// A stage holds `depth_of(width)` pairs: a panel of the weights, and one of x.
template <class Config, int Groups>
struct PlainTile {
  KJIT_CONSTANT int group_bytes = group_rows * panel_row_bytes;
  KJIT_CONSTANT int x_offset = Groups * group_bytes;  // in a pair

  static constexpr int depth_of(int width) { return linear_depth(width, hopper); }
  static constexpr int pair_bytes(int width) { return x_offset + width * panel_row_bytes; }
  static constexpr int loaded_bytes(int span) { return pair_bytes(span); }

  template <int MaxWidth>
  using TileSums = Sums<MaxWidth>;

  static void prefetch(const LinearParams& p, int row, int panel) {
    prefetch_panel(p.weight, row, panel * panel_columns);
  }

  static void load(const Stage& stage, int offset, const LinearParams& p, int row, int panel,
                   Eviction eviction) {
    stage.load(offset, p.weight, row, panel * panel_columns, eviction);
  }

  /// Calls `visit(offset in a pair, row of the weights)` for each part of a tile's weights. With a gate, the
  /// up rows are `features` further on.
  template <class Visit>
  static void for_each_part(int first_row, int features, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < (Config::gated ? 2 * Groups : 1); ++i)
      visit(i * group_bytes / 2, first_row + i / 2 * group_rows / 2 + i % 2 * features);
  }

  template <class OwnSums, class AnyRing, class Width>
  static void multiply(OwnSums& sums, AnyRing& ring, int steps, int group, Width width) {
    sums.consume(ring, steps, [&](u32 stage, bool /*first*/) {
#pragma unroll
      for (int d = 0; d < depth_of(width.columns); ++d) {
        const u32 pair = stage + d * pair_bytes(width.columns);
        const Panels<false> weights{pair + group * group_bytes};
        const Panels<false> x{pair + x_offset};
#pragma unroll
        for (int s = 0; s < x.slices; ++s)
          sums.template multiply<typename Config::Element>(width, weights, s, x, s, false);
      }
    });
  }
};

}  // namespace kjit::device
