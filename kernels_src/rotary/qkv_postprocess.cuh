// Each warp takes one tile of a token's query, key or value heads. Heads are rounded between normalising and
// turning, as they are between the two separate ops.
//
// Attention gives a later token's value a weight of zero, which does not stop a NaN. So a value that is not
// finite is cached as zeros, and its key as NaN: a mask does stop that, and whoever sees the token still
// fails.

#include "../common/dependent_launch.cuh"
#include "../common/heads.cuh"
#include "qkv_postprocess_params.h"

namespace kjit::device {

template <class Config>
class QkvPostprocess {
  using T = typename Config::Element;
  using Params = QkvPostprocessParams;
  using Tile = HeadTile<T, Config::head_dim, Config::heads_per_thread>;
  using ValueTile = HeadTile<T, Config::value_head_dim, Config::heads_per_thread>;

  KJIT_CONSTANT int query_tiles = ceil_div(Config::query_heads, Tile::heads);
  KJIT_CONSTANT int key_tiles = ceil_div(Config::kv_heads, Tile::heads);
  KJIT_CONSTANT int value_tiles = ceil_div(Config::kv_heads, ValueTile::heads);

  /// What a tile's heads need. One body serves all three parts, which keeps the compile short.
  struct Job {
    const Params::Part& part;
    int tile;
    int heads;
    bool normalize;
    bool is_value;
    bool cached;
  };

 public:
  static void run(const Params& p) {
    const auto [token, index] =
        TileIndex::of_this_warp<query_tiles + key_tiles + value_tiles, Config::warps>();
    allow_next_kernel();
    if (token >= p.tokens) return;
    const Job job = job_for(p, index);
    if (same_type<Tile, ValueTile> || !job.is_value) {
      process<Tile>(p, token, job);
    } else {
      process<ValueTile>(p, token, job);
    }
  }

 private:
  static Job job_for(const Params& p, int index) {
    if (index < query_tiles)
      return {p.query, index, Config::query_heads, Config::normalize_query, false, false};
    index -= query_tiles;
    if (index < key_tiles)
      return {p.key, index, Config::kv_heads, Config::normalize_key, false, Config::write_cache};
    return {p.value, index - key_tiles, Config::kv_heads, Config::normalize_value, true, Config::write_cache};
  }

  template <class AnyTile>
  static void process(const Params& p, i64 token, const Job& job) {
    constexpr bool may_rotate = Config::rotary_dim > 0 && same_type<AnyTile, Tile>;
    AnyTile tile{job.tile, job.heads};
    ChunkRotator<Config> rotator;
    if constexpr (may_rotate) rotator.prepare(tile.lane());

    wait_for_previous_kernel();
    const i64 position = p.positions[token];
    const i64 slot = job.cached ? p.slots[token] : 0;
    tile.load(job.part.from, token, p.aligned);
    Array<bool, Config::heads_per_thread> flaws{};
    if constexpr (Config::write_cache) {
      if (job.cached) flaws = tile.template flaws_in<Config::value_head_dim>(p.value.from, token, p.aligned);
    }
    if (job.normalize) {
      const auto weights =
          AnyTile::template load_weights<Config::one_plus>(static_cast<const T*>(job.part.weight), p.aligned);
      tile.template normalize<Config::one_plus>(Config::epsilon, weights);
    }
    if constexpr (may_rotate) {
      __shared__ typename Tile::Exchange exchange[Config::warps];
      if (!job.is_value)
        tile.rotate(rotator, position, exchange[threadIdx.x / warp_size],
                    &job.part == &p.query ? query_gain<Config>(position) : 1);
    }
    if constexpr (Config::write_cache) {
      tile.fill_where(flaws, job.is_value ? 0 : not_a_number());
      if (job.cached) return store_in_cache(p, job.part, slot, tile);
    }
    tile.store(job.part.to, token, p.aligned);
  }

  static void store_in_cache(const Params& p, const Params::Part& part, i64 slot, const auto& tile) {
    using Cached = typename Config::Cached;
    if (slot < 0 || slot >= p.slot_count) return;
    const auto heads_in = [&]<class Unit>(const Cache<void>& cache, Unit /*of_strides*/, int elements) {
      return OutputRows{cache.row<Unit>(slot / p.rows_per_page, 0, slot % p.rows_per_page), 0,
                        elements * cache.head_stride};
    };
    const OutputRows heads = heads_in(part.cache, Cached{}, 1);
    if constexpr (Config::row_scales) {
      tile.template store_fp8<true>(heads, heads_in(part.row_scales, Array<bf16, 2>{}, 2));
    } else if constexpr (same_type<Cached, e4m3>) {
      tile.template store_fp8<false>(heads, part.scale);
    } else {
      tile.store(heads, 0, p.aligned);
    }
  }
};

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    qkv_postprocess(const __grid_constant__ kjit::device::QkvPostprocessParams params) {
  kjit::device::QkvPostprocess<Config>::run(params);
}
