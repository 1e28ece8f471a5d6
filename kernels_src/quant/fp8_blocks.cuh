// y = x Wᵀ on Hopper, for many rows of FP8 with a scale for each group. Here the tokens are the product's
// rows, so a thread needs the scales of just two of them. As its columns, theirs would take more of shared
// memory's time than the products leave.
#pragma once

#include "../matrix/features.cuh"
#include "products.cuh"
#include "quant_linear_params.h"

namespace kjit::device {

template <class Config>
class Fp8Blocks {
  using At = Fp8BlockStage;
  using Writer = FeatureWriter<Config, Config::ragged>;
  using TileSums = Sums<At::tiles * group_rows>;
  using HalfSums = Sums<2 * group_rows>;

  KJIT_CONSTANT int tile_fragments = group_rows / fragment_columns;
  KJIT_CONSTANT int tile_strips = group_rows / strip_rows;

 public:
  explicit Fp8Blocks(const QuantLinearParams& params) : p_{params}, pipeline_{params.schedule, params.x} {}

  void run() {
    pipeline_.run([&] { load(); }, [&] { multiply(); });
  }

 private:
  Tile tile_of(int job) const { return p_.schedule.tile(job, pipeline_.rank()); }

  /// Each of a pair loads half of the weights. Past the end, the last tile and block stand in.
  void load_tile(Tile tile) {
    const PackedOperand& weight = p_.weight;
    const int rank = pipeline_.rank();
    const int token = tile.down * At::tokens;
    const int x_scale_bytes = 4 * clamped(round_up(p_.x.rows, 4) - token, 0, At::tokens);
    const int last_block = (weight.inputs - 1) / block_inputs;
#pragma unroll 1
    for (int step = 0; step < p_.schedule.steps; ++step) {
      pipeline_.ring().fill(At::x_scales + x_scale_bytes, [&](const Stage& stage) {
        stage.load(0, p_.x, token, step * panel_columns);
#pragma unroll
        for (int i = 0; i < At::tiles; ++i) {
          const int own = min(tile.across * At::tiles + i, weight.tiles - 1);
          stage.load_bytes_into_pair(
              At::words + (rank * At::tiles + i) * At::block_bytes,
              weight.words + own * weight.words_stride + min(2 * step + rank, last_block) * At::block_bytes,
              At::block_bytes);
          if (i % 2 == rank)
            stage.load_bytes_into_pair(
                At::scales + i * At::tile_scale_bytes,
                weight.scales + own * weight.scales_stride + step * At::tile_scale_bytes,
                At::tile_scale_bytes);
        }
        if (x_scale_bytes > 0)
          stage.load_bytes(At::x_scales,
                           reinterpret_cast<const u8*>(p_.x_scales + step * p_.x_scales_stride + token),
                           x_scale_bytes, Eviction{false});
      });
    }
  }

  void load() {
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) { load_tile(tile_of(job)); });
    allow_next_kernel();
  }

  /// For half of a stage's tiles.
  struct Scales {
    Four<float> strips[2];
    float tokens[2];
  };

  Scales scales_of(u32 stage, int half) const {
    const u8* memory = shared_pointer(stage);
    const float* tokens = reinterpret_cast<const float*>(memory + At::x_scales) +
                          pipeline_.group() * group_rows + TileSums::row_of(0) + quad();
    return {{Four<float>::at(memory + At::scales, 2 * half * tile_strips),
             Four<float>::at(memory + At::scales, (2 * half + 1) * tile_strips)},
            {tokens[0], tokens[8]}};
  }

  void start_half(HalfSums& part, u32 stage, int half) const {
    const Panels<false> x{stage + pipeline_.group() * group_rows * panel_row_bytes};
    const u32 weights = stage + At::words + 2 * half * At::block_bytes;
    part.settle();
    start_products([&] {
#pragma unroll
      for (int slice = 0; slice < x.slices; ++slice)
        start_fp8_product<2 * group_rows>(part.fragments, x.descriptor(slice),
                                          describe_fp8_weights(weights, At::tiles * At::block_bytes, slice),
                                          slice > 0);
    });
  }

  static void add_half(TileSums& sums, HalfSums& part, const Scales& scales, int half) {
    part.settle();
#pragma unroll
    for (int f = 0; f < part.count; ++f) {
      const float scale =
          scales.strips[f / tile_fragments][f % tile_fragments * fragment_columns / strip_rows];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums.fragments[half * part.count + f][i] += part.fragments[f][i] * (scale * scales.tokens[i / 2]);
    }
  }

  /// Half of the tiles at a time, for want of registers. One group scales and adds while the other
  /// multiplies. Shared memory is slow to answer meanwhile, so each half's scales are read during the half
  /// before it.
  void multiply_tile(TileSums& sums) {
    Ring& ring = pipeline_.ring();
    HalfSums part{};
    TakenStage stage = ring.take();
    Scales first = scales_of(stage.address, 0);
#pragma unroll 1
    for (int left = p_.schedule.steps; left > 0; --left) {
      start_half(part, stage.address, 0);
      const Scales second = scales_of(stage.address, 1);
      finish_products<0>();
      add_half(sums, part, first, 0);

      start_half(part, stage.address, 1);
      const int done = stage.index;
      if (left > 1) stage = ring.take();
      first = scales_of(stage.address, 0);
      finish_products<0>();
      ring.release(done);
      add_half(sums, part, second, 1);
    }
  }

  void multiply() {
    wait_for_previous_kernel();
    pipeline_.for_each_job([&](int job) {
      TileSums sums{};
      multiply_tile(sums);

      const Tile tile = tile_of(job);
      const int token = tile.down * At::tokens + pipeline_.group() * group_rows;
      const Range tokens{token, clamped(p_.x.rows, token, token + group_rows)};
#pragma unroll
      for (int i = 0; i < At::tiles; ++i) {
        const Writer writer{p_.output, (tile.across * At::tiles + i) * Writer::features, tokens};
        pipeline_.drain_transposed(sums, i * tile_fragments, [&](const Pass& pass) { writer.write(pass); });
      }
    });
  }

  const QuantLinearParams& p_;
  Pipeline<2> pipeline_;
};

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(kjit::device::Pipeline<2>::threads, 1)
    quant_linear_blocks(const __grid_constant__ kjit::device::QuantLinearParams params) {
  kjit::device::Fp8Blocks<Config>{params}.run();
}
