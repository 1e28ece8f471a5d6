// Attention over the cached keys, in runs that the next phase merges.
#pragma once

#include "../attention/warp_attention.cuh"
#include "merge.cuh"

namespace kjit::device::megakernel {

/// A block attends for one token's query heads of one KV head, over a run of the keys. The pass's own keys
/// are fresh: a block makes those that are in its run, and caches its token's.
template <class Spec>
class RunAttention {
  using Shape = AttentionShape<Spec>;
  using Heads = typename Shape::Heads;
  using Exchange = typename Heads::Exchange;
  KJIT_CONSTANT int dim = Spec::head_dim;
  KJIT_CONSTANT int exchange_pitch = sizeof(Exchange) / sizeof(bf16);
  KJIT_CONSTANT int head_pitch = exchange_pitch / Heads::heads;

  struct Scratch {
    Exchange queries[Shape::query_tiles];
    Exchange fresh[Config::width][2];  // the key and the value, by how far they are behind the token
    float records[attention_warps][Shape::group][Spec::record_floats];
  };

 public:
  RunAttention(Block& block, const AttentionOperands& layer, const KeyRun& run)
      : block_{block}, layer_{layer}, run_{run} {}

  void run() const {
    const int nearest = max(position_ - (run_.tiles.first + run_.tiles.count) * tile_keys + 1, 0);
    const int farthest = min(position_ - run_.tiles.first * tile_keys, earlier_);
#pragma unroll 1
    for (int job = block_.warp; job < Shape::query_tiles + max(farthest - nearest + 1, 0); job += workers)
      prepare_heads(job, nearest + job - Shape::query_tiles);
    sync_workers();
    attend();
    sync_workers();
    send_results();
    if (nearest == 0 && block_.warp == workers - 1) cache_own_key();
    sync_workers();
  }

 private:
  Scratch& scratch() const { return block_.scratch<Scratch>(); }
  static bf16* elements(Exchange& heads) { return reinterpret_cast<bf16*>(heads); }

  /// Heads of a token's projection, and how far apart they go in shared memory.
  struct Wanted {
    int token;
    int first;
    int stride;
    int count;
    int pitch;
  };

  void receive_heads(const Wanted& heads, bf16* to) const {
    constexpr int fours = dim / 4;
    const u32 lane = fresh_lane();
    const auto head_of = [lane](int i) -> int { return (i * warp_size + lane) / fours; };
    const auto dim_of = [lane](int i) -> int { return (i * warp_size + lane) % fours * 4; };
    const auto got = receive<Four<bf16>, ceil_div(larger(Heads::heads, 2) * fours, warp_size)>(
        block_.p, block_.phase - 1, [&](int i) {
          return four_at(block_, projected_channel, heads.token,
                         heads.first + head_of(i) * heads.stride + dim_of(i), head_of(i) < heads.count);
        });
#pragma unroll
    for (int i = 0; i < got.size; ++i) {
      if (head_of(i) < heads.count)
        *reinterpret_cast<Four<bf16>*>(to + head_of(i) * heads.pitch + dim_of(i)) = got[i];
    }
    __syncwarp();
  }

  /// As `qkv_postprocess` does: a tile of queries, or past those the key and value so far `behind`.
  void prepare_heads(int tile, int behind) const {
    const bool is_query = tile < Shape::query_tiles;
    if (is_query || lone_token) behind = 0;
    const int first_head = tile * Heads::heads;
    const Wanted wanted =
        is_query ? Wanted{run_.token, (run_.head * Shape::group + first_head) * Shape::query_stride,
                          Shape::query_stride, min(Shape::group - first_head, Heads::heads), head_pitch}
                 : Wanted{run_.token - behind, Shape::first_key + run_.head * dim, Shape::key_to_value, 2,
                          exchange_pitch};
    Exchange& place = is_query ? scratch().queries[tile] : scratch().fresh[behind][0];
    const auto weights = Heads::template load_weights<Spec::one_plus>(
        static_cast<const bf16*>(is_query ? layer_.query_norm : layer_.key_norm), true);
    ChunkRotator<Spec> rotator;
    rotator.prepare(Heads::lane());
    rotator.seek(position_ - behind);
    rotator.settle();
    receive_heads(wanted, elements(place));
    block_.mark(&Span::has_inputs);

    Heads heads{0, is_query ? wanted.count : 1};
    heads.load({elements(place), 0, head_pitch}, 0, true);
    __syncwarp();
    if constexpr (Spec::head_norms) heads.template normalize<Spec::one_plus>(Spec::epsilon, weights);
    if constexpr (Spec::rotary_dim > 0) heads.rotate(rotator, place);
    __syncwarp();
    heads.publish(place);
  }

  void cache_own_key() const {
    const i64 row = Shape::row_of(block_, layer_, run_.token, run_.head, position_);
    copy_fresh(0, [&](int half) {
      return static_cast<uint4*>(half == 0 ? layer_.keys : layer_.values) + row * (dim / 8) + lane_index();
    });
  }

  /// A thread's 16 bytes of the key and of the value go to `place(0)` and `place(1)`.
  template <class Place>
  void copy_fresh(int behind, const Place& place) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane_index() < dim / 8)
        *place(half) = reinterpret_cast<const uint4*>(scratch().fresh[behind][half])[lane_index()];
    }
  }

  /// Fills the rows that the loader left empty. The token is `latest` rows past the tile's first.
  void insert_fresh(u32 keys, int latest) const {
#pragma unroll 1
    for (int row = max(latest - earlier_, 0); row <= min(latest, tile_keys - 1); ++row) {
      const u32 place = keys + TilePlace<Spec>{row, 16 * lane_index()}.in(0, 0, 0);
      copy_fresh(latest - row, [&](int half) {
        return static_cast<uint4*>(__cvta_shared_to_generic(place + half * Shape::tile_bytes));
      });
    }
    __syncwarp();
  }

  /// The first few workers take the tiles in turn.
  void attend() const {
    const int active_warps = min(run_.tiles.count, attention_warps);
    WarpAttention<Spec, true> attention{elements(scratch().queries[0]) + quad() * head_pitch, head_pitch,
                                        block_.warp < active_warps ? Shape::group : 0, Spec::attention_scale,
                                        scratch().records[block_.warp % attention_warps]};
#pragma unroll 1
    for (int done = 0; done < run_.tiles.count; done += Shape::stage_tiles) {
      const TakenStage stage = block_.ring.take<Shape::stage_bytes>();
      const int end = block_.warp < active_warps ? min(run_.tiles.count - done, Shape::stage_tiles) : 0;
#pragma unroll 1
      for (int i = (block_.warp - done) & (attention_warps - 1); i < end; i += attention_warps) {
        const u32 keys = stage.address + i * 2 * Shape::tile_bytes;
        const int latest = position_ - (run_.tiles.first + done + i) * tile_keys;
        if (latest - earlier_ < tile_keys) insert_fresh(keys, latest);
        attention.add_tile(
            keys,
            [&](int row) { return row <= latest && (Spec::window == 0 || latest - row < Spec::window); },
            [&] { return keys + Shape::tile_bytes; });
      }
      block_.ring.release(stage);
    }
    if (block_.warp < active_warps) attention.store();
  }

  /// A Partial's record for each head, or with nothing to merge the next phase's outputs.
  void send_results() const {
#pragma unroll 1
    for (u32 item = fresh_thread(); item < Shape::group * dim / 4; item += worker_threads) {
      const int head = run_.head * Shape::group + item / (dim / 4);
      const int first_dim = item % (dim / 4) * 4;
      auto outputs =
          mixed_outputs<Spec>(block_, run_.token, head * dim + first_dim, run_.whole, block_.phase + 1);
      const Partial total = merge_partials<attention_warps>(
          min(run_.tiles.count, attention_warps), 1,
          [&](int warp) { return Partial::load<dim>(scratch().records[warp][item / (dim / 4)], first_dim); });
      if (run_.whole) {
        outputs(total);
      } else {
        PartialPlace<Spec>{block_, run_.number, head, first_dim}.put(block_, total);
      }
    }
  }

  Block& block_;
  const AttentionOperands& layer_;
  KeyRun run_;
  int position_ = block_.position_of(run_.token);
  int earlier_ = block_.earlier_than(run_.token);
};

template <class Spec>
struct Attend : AttentionOperands {
  KJIT_CONSTANT Phase name = Phase::attend;

  void load(Block& block) const {
    KeyRuns<Spec>{block}.for_each([&](const KeyRun& run) { load_run(block, run); });
  }

  void work(Block& block) const {
    KeyRuns<Spec>{block}.for_each([&](const KeyRun& run) { RunAttention<Spec>{block, *this, run}.run(); });
  }

 private:
  using Shape = AttentionShape<Spec>;
  using Copier = TileCopier<Spec>;

  void load_run(Block& block, const KeyRun& run) const {
#pragma unroll 1
    for (int done = 0; done < run.tiles.count; done += Shape::stage_tiles) {
      block.filler.fill<Shape::stage_bytes>([&](const Stage& stage) {
#pragma unroll 1
        for (int i = 0; i < min(run.tiles.count - done, Shape::stage_tiles); ++i)
          load_tile(block, run, run.tiles.first + done + i, stage.address + 2 * i * Shape::tile_bytes);
        stage.full.arrive_after_copies();
      });
    }
  }

  /// The pass's own keys are still to be made. They and the rest of their tiles become zeros.
  void load_tile(const Block& block, const KeyRun& run, int tile, u32 address) const {
    const Copier copier;
    const int key = tile * tile_keys + Copier::own_row();
    const int cached = block.position_of(run.token) - block.earlier_than(run.token);
    const i64 first =
        Shape::row_of(block, *this, run.token, run.head, key) * Spec::head_dim + Copier::own_dim();
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      copier.copy_once(address + half * Shape::tile_bytes,
                       static_cast<const bf16*>(half == 0 ? keys : values) + first, cached - key);
    }
  }
};

}  // namespace kjit::device::megakernel
