// A tile's product with packed weights.
#pragma once

#include "fp8_tile.cuh"

namespace kjit::device {

template <class Config, int Groups, int MaxWidth>
class PackedTile {
 public:
  using TileSums = Sums<MaxWidth, typename Config::Sum, true>;

  KJIT_CONSTANT bool fp8_products = Config::rounded && type_of<Config> == WeightType::e4m3;

  static constexpr QuantStage stage_for(int width) {
    return {layout_of<Config>(), Config::rounded, width, hopper};
  }

  /// Before and after `multiply`. FP8's products see to that themselves.
  static void settle(TileSums& sums) {
    if (!fp8_products) sums.settle();
  }

  template <class AnyRing, class Width>
  static void multiply(TileSums& sums, AnyRing& ring, int steps, int group, Width width) {
    using Fp8 = Fp8Tile<Config, Groups, MaxWidth, Width>;
    if constexpr (!fp8_products) {
      unpack_and_multiply(sums, ring, steps, group, width);
    } else if constexpr (Config::group_size == 0) {
      Fp8{group, width}.add_runs(sums, ring, steps);
    } else {
      Fp8{group, width}.add_groups(sums, ring, steps);
    }
  }

 private:
  /// One slice is unpacked while the one before it is multiplied. No product outlasts its stage, because the
  /// next turn of the loop writes the registers that it reads.
  template <class AnyRing, class Width>
  static void unpack_and_multiply(TileSums& sums, AnyRing& ring, int steps, int group, Width width) {
    constexpr QuantStage shape = stage_for(Width::known);
    const auto [words, scales] = shape.offsets(group, Groups, width.columns);
    const QuantStage::Offsets own{uniform(words), uniform(scales)};  // or each step would work them out again
    // Long products hide the wait for the next stage. After short ones, their own is best let go first.
    constexpr bool takes_early = hopper && Width::known > 128;
    TakenStage next = takes_early ? ring.take() : TakenStage{};
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const TakenStage stage = takes_early ? next : ring.take();
      const Fetched<Config, shape.blocks, shape.scale_rows, shape.zero_rows> weights{
          shared_pointer(stage.address), own, TileSums::row_of(0) + quad()};
#pragma unroll
      for (int i = 0; i < shape.contents.panels; ++i) {
        const int offset = i * width.columns * panel_row_bytes;
        multiply_slice<Config, 0>(sums.fragments, width, weights.slice(i, 0), stage.address, offset);
        finish_products<1>();
        multiply_slice<Config, 1>(sums.fragments, width, weights.slice(i, 1), stage.address, offset);
        finish_products<1>();
      }
      if (takes_early && left > 1) next = ring.take();
      finish_products<0>();
      ring.release(stage.index);
    }
  }
};

}  // namespace kjit::device
