// A tile's product of FP8 with FP8. Tensor cores keep those sums in 14 bits, so they must not grow long
// there. One group sees to that while the other multiplies.
#pragma once

#include "products.cuh"
#include "weight_stream.cuh"

namespace kjit::device {

template <class Config, int Groups, int MaxWidth, class Width>
class Fp8Tile {
  using TileSums = Sums<MaxWidth, float, true>;

  KJIT_CONSTANT int fragments = (hopper ? Width::known : MaxWidth) / fragment_columns;

 public:
  Fp8Tile(int group, Width width) : width_{width}, own_{shape().offsets(group, Groups, width.columns)} {}

  /// For scales that wait until the sums are done. There are no registers for a second set of sums, so after
  /// each run their leading bits move into halves of registers, and the tensor cores go on from the exact
  /// rest.
  template <class AnyRing>
  void add_runs(TileSums& sums, AnyRing& ring, int steps) {
    constexpr int run = fp8_run / shape().contents.inputs;
    Array<u32, 2 * fragments> leading{};
#pragma unroll 1
    for (int left = steps;;) {
      sums.settle();
      sums.consume(ring, min(left, run), [&](u32 stage, bool /*first*/) {
#pragma unroll
        for (int panel = 0; panel < shape().contents.panels; ++panel)
          multiply_panel(sums, stage, panel, false);
      });
      sums.settle();
      if ((left -= run) <= 0) break;
      for_each_pair(sums, leading, [](float& low, float& high, u32& both) {
        add_pair(low, high, both, 1);
        both = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        add_pair(low, high, both, -1);
      });
    }
    for_each_pair(sums, leading, [](float& low, float& high, u32 both) { add_pair(low, high, both, 1); });
  }

  /// For a scale of each panel's own.
  template <class AnyRing>
  void add_groups(TileSums& sums, AnyRing& ring, int steps) {
    Sums<fragments * fragment_columns> part{};
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const TakenStage stage = ring.take();
      const u8* memory = shared_pointer(stage.address);
#pragma unroll
      for (int panel = 0; panel < shape().contents.panels; ++panel) {
        part.settle();
        start_products([&] { multiply_panel(part, stage.address, panel, true); });
        // Shared memory is slow to answer while products run, so the scales are read early.
        constexpr int early = smaller(fragments, !hopper ? 0 : Groups == 1 ? 12 : 16);
        const float scale = reinterpret_cast<const float*>(
            memory + own_.scales)[panel * group_rows / strip_rows + TileSums::warp()];
        const auto factors_of = [&](int fragment) {
          const auto* tokens =
              reinterpret_cast<const float2*>(memory + shape().x_scales_offset(Groups, width_.columns));
          const float2 pair =
              tokens[(panel * width_.columns + fragment * fragment_columns) / 2 + quad_lane()];
          return float2{pair.x * scale, pair.y * scale};
        };
        Array<float2, larger(early, 1)> factors;
#pragma unroll
        for (int f = 0; f < early; ++f) factors[f] = factors_of(f);
        finish_products<0>();
        part.settle();
#pragma unroll
        for (int f = 0; f < fragments; ++f) {
          if (f * fragment_columns >= width_.columns) break;
          const float2 own = f < early ? factors[f] : factors_of(f);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums.fragments[f][i] += part.fragments[f][i] * (i % 2 == 0 ? own.x : own.y);
        }
      }
      __syncwarp();
      ring.release(stage.index);
    }
  }

 private:
  static constexpr QuantStage shape() { return {layout_of<Config>(), true, Width::known, hopper}; }

  template <class Visit>
  static void for_each_pair(TileSums& sums, Array<u32, 2 * fragments>& leading, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < leading.size; ++i)
      visit(sums.fragments[i / 2][i % 2 * 2], sums.fragments[i / 2][i % 2 * 2 + 1], leading[i]);
  }

  /// The high one keeps the other's bits behind its own, which does no harm: they are taken off and added
  /// alike.
  static void add_pair(float& low, float& high, u32 both, float sign) {
    low += sign * __uint_as_float(both << 16);
    high += sign * __uint_as_float(both);
  }

  template <class AnySums>
  void multiply_panel(AnySums& sums, u32 stage, int panel, bool anew) const {
#if KJIT_HOPPER
    constexpr int block_bytes = layout_of<Config>().block_bytes();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      start_fp8_product<Width::columns>(
          sums.fragments,
          describe_fp8_weights(stage + own_.words + 2 * panel * block_bytes, block_bytes, slice),
          Panels<false>{stage + panel * Width::columns * panel_row_bytes}.descriptor(slice),
          slice > 0 || !anew);
    }
#else
    const Fetched<Config, shape().blocks, 0, 0> weights{shared_pointer(stage), own_,
                                                        TileSums::row_of(0) + quad()};
    if (anew) sums = {};
    multiply_slice<Config, 0>(sums.fragments, width_, weights.slice(panel, 0), stage, 0);
    multiply_slice<Config, 1>(sums.fragments, width_, weights.slice(panel, 1), stage, 0);
#endif
  }

  Width width_;
  QuantStage::Offsets own_;
};

}  // namespace kjit::device
