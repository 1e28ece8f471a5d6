// A tile's product with weights in bf12. Its stages and its order of summing are those of plain weights.
#pragma once

#include "bf12.cuh"
#include "plain_tile.cuh"

namespace kjit::device {

/// Each part of a tile has its strips' units, and then their headers.
template <class Config, int Groups>
struct Bf12Tile : PlainTile<Config, Groups> {
  using Plain = PlainTile<Config, Groups>;

  template <int MaxWidth>
  using TileSums = Sums<MaxWidth, float, true>;

  static constexpr int loaded_bytes(int span) {
    return Groups * warps * (Bf12::bytes + Bf12::header_bytes) + span * panel_row_bytes;
  }

  static void prefetch(const LinearParams& p, int row, int panel) {
    prefetch_panel(p.weight, row / Bf12::rows, panel * (Bf12::bytes / 8));
  }

  static void load(const Stage& stage, int offset, const LinearParams& p, int row, int panel,
                   Eviction eviction) {
    const int first = row / Bf12::rows;
#if KJIT_HOPPER
    stage.load(offset, p.weight, first, panel * (Bf12::bytes / 8), eviction);
    stage.load(offset + headers_offset, p.headers, first, panel * (Bf12::header_bytes / 8));
#else
    const int byte = threadIdx.x % group_threads * 16;
    const bool is_header = byte == Bf12::bytes;
    const int size = is_header ? Bf12::header_bytes : Bf12::bytes;
    const auto* own =
        static_cast<const u8*>(p.weight.data) + panel * size + (is_header ? 2 * p.weight.columns : byte);
#pragma unroll
    for (int i = 0; i < part_strips; ++i) {
      if (byte <= Bf12::bytes)
        copy_async<16>(stage.address + offset + (is_header ? headers_offset : byte) + i * size,
                       own + 2 * min(first + i, p.weight.rows - 1) * p.weight.stride, true);
    }
#endif
  }

  /// A stage is read and patched while the one before it is multiplied. No product outlasts its turn of the
  /// loop, because the next turn writes the registers that it reads.
  template <class OwnSums, class AnyRing, class Width>
  static void multiply(OwnSums& sums, AnyRing& ring, int steps, int group, Width width) {
    constexpr int depth = Plain::depth_of(Width::known);
    const int strip = group * warps + warp_index() % warps;
    const int part = strip / part_strips * Plain::group_bytes / 2;
    const int unit = uniform(part + strip % part_strips * Bf12::bytes);
    const int header = uniform(part + headers_offset + strip % part_strips * Bf12::header_bytes);
    Array<Bf12Bytes, depth> units;
    const auto take = [&] {
      const TakenStage stage = ring.take();
#pragma unroll
      for (int d = 0; d < depth; ++d) {
        const u32 pair = stage.address + d * Plain::pair_bytes(width.columns);
        units[d] = {shared_pointer(pair + unit), shared_pointer(pair + header), lane_index()};
      }
      return stage;
    };
    TakenStage next = take();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const TakenStage stage = next;
      multiply_stage(sums, units, stage.address, width);
      if (left > 1) next = take();
      finish_products<0>();
      ring.release(stage.index);
    }
  }

 private:
  KJIT_CONSTANT int warps = group_rows / Bf12::rows;
  KJIT_CONSTANT int part_strips = Config::gated ? warps / 2 : Groups * warps;
  KJIT_CONSTANT int headers_offset = part_strips * Bf12::bytes;

  template <class OwnSums, int Depth, class Width>
  static void multiply_stage(OwnSums& sums, const Array<Bf12Bytes, Depth>& units, u32 stage, Width width) {
    constexpr int slices = Panels<false>::slices;
    Array<MatrixA, Depth * slices> weights;
#pragma unroll
    for (int i = 0; i < weights.size; ++i) weights[i] = units[i / slices].operand(i % slices);
      // Or some would be made after the fence, and need another.
#pragma unroll
    for (int i = 0; i < 4 * weights.size; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4]));
    start_products([&] {
#pragma unroll
      for (int i = 0; i < weights.size; ++i) {
        const Panels<false> x{stage + i / slices * Plain::pair_bytes(width.columns) + Plain::x_offset};
        sums.template multiply<bf16>(width, weights[i], x, i % slices);
      }
    });
  }
};

}  // namespace kjit::device
