// Attention over the cached keys, in splits that the next phase merges.
#pragma once

#include "../attention/warp_attention.cuh"
#include "merge.cuh"

namespace kjit::device::megakernel {

/// A block attends for the query heads of one KV head, over its split of the keys, and sends a Partial's
/// record for each. The block with the latest keys also makes the step's own, and caches it.
template <class Spec>
class SplitAttention {
  using Shape = AttentionShape<Spec>;
  using Heads = typename Shape::Heads;
  KJIT_CONSTANT int dim = Spec::head_dim;
  KJIT_CONSTANT int head_pitch = sizeof(typename Heads::Exchange) / sizeof(bf16) / Heads::heads;
  KJIT_CONSTANT int key_tile = Shape::query_tiles;
  KJIT_CONSTANT int value_tile = key_tile + 1;

  struct Scratch {
    typename Heads::Exchange heads[value_tile + 1];
    float records[attention_warps][Shape::group][Spec::record_floats];
  };

 public:
  SplitAttention(Block& block, const AttentionOperands& layer) : block_{block}, layer_{layer} {}

  void run() const {
    if (share_.tiles.count == 0) return;
#pragma unroll 1
    for (int tile = block_.warp; tile <= (share_.has_latest() ? value_tile : key_tile - 1); tile += workers)
      prepare_heads(tile);
    sync_workers();
    attend();
    sync_workers();
    send_records();
    sync_workers();  // the next inputs take the records' place
  }

 private:
  Scratch& scratch() const { return block_.scratch<Scratch>(); }
  bf16* heads_of(int tile) const { return reinterpret_cast<bf16*>(scratch().heads[tile]); }

  /// Copies `count` heads, from an element of the projection on.
  void receive_heads(int first, int count, bf16* to) const {
    constexpr int fours = dim / 4;
    const auto head_of = [](int i) { return (i * warp_size + lane_index()) / fours; };
    const auto dim_of = [](int i) { return (i * warp_size + lane_index()) % fours * 4; };
    const auto got = receive<Four<bf16>, ceil_div(Heads::heads * fours, warp_size)>(
        block_.p, block_.phase - 1, [&](int i) {
          return four_at(block_, projected_channel, first + head_of(i) * Shape::query_stride + dim_of(i),
                         head_of(i) < count);
        });
#pragma unroll
    for (int i = 0; i < got.size; ++i) {
      if (head_of(i) < count)
        *reinterpret_cast<Four<bf16>*>(to + head_of(i) * head_pitch + dim_of(i)) = got[i];
    }
    __syncwarp();
  }

  /// As `qkv_postprocess` does.
  void prepare_heads(int tile) const {
    const bool is_query = tile < key_tile;
    const int count = is_query ? min(Shape::group - tile * Heads::heads, Heads::heads) : 1;
    const int first = is_query
                          ? (share_.head * Shape::group + tile * Heads::heads) * Shape::query_stride
                          : (tile == key_tile ? Shape::first_key : Shape::first_value) + share_.head * dim;
    const auto weights = Heads::template load_weights<Spec::one_plus>(
        static_cast<const bf16*>(is_query ? layer_.query_norm : layer_.key_norm), true);
    ChunkRotator<Spec> rotator;
    rotator.prepare(Heads::lane());
    const i64 row = Shape::row_of(layer_, share_.head, block_.position);
    receive_heads(first, count, heads_of(tile));
    block_.mark(&Span::has_inputs);

    Heads heads{0, count};
    heads.load({heads_of(tile), 0, head_pitch}, 0, true);
    if (tile != value_tile) {
      __syncwarp();
      if constexpr (Spec::head_norms) heads.template normalize<Spec::one_plus>(Spec::epsilon, weights);
      if constexpr (Spec::rotary_dim > 0) heads.rotate(rotator, block_.position, scratch().heads[tile]);
      __syncwarp();
      heads.publish(scratch().heads[tile]);
    }
    if (!is_query) heads.store({tile == key_tile ? layer_.keys : layer_.values, dim, 0}, row, true);
  }

  /// Puts the step's key and value in the row that the loader left empty.
  void insert_latest(u32 keys) const {
    if (lane_index() < dim / 8) {
      const u32 place = keys + TilePlace<Spec>{block_.position % tile_keys, 16 * lane_index()}.in(0, 0, 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<uint4*>(__cvta_shared_to_generic(place + i * Shape::tile_bytes)) =
            reinterpret_cast<const uint4*>(heads_of(key_tile + i))[lane_index()];
      }
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // the copy engine writes here next
    __syncwarp();
  }

  /// The first few workers take the tiles in turn.
  void attend() const {
    const int active_warps = min(share_.tiles.count, attention_warps);
    WarpAttention<Spec> attention{heads_of(0) + quad() * head_pitch, head_pitch,
                                  block_.warp < active_warps ? Shape::group : 0, Spec::attention_scale,
                                  scratch().records[block_.warp % attention_warps]};
#pragma unroll 1
    for (int done = 0; done < share_.tiles.count; done += Shape::stage_tiles) {
      const TakenStage stage = block_.ring.take();
      const int end = block_.warp < active_warps ? min(share_.tiles.count - done, Shape::stage_tiles) : 0;
#pragma unroll 1
      for (int i = (block_.warp - done) & (attention_warps - 1); i < end; i += attention_warps) {
        const u32 keys = stage.address + i * 2 * Shape::tile_bytes;
        const int latest = block_.position - (share_.tiles.first + done + i) * tile_keys;
        if (latest < tile_keys) insert_latest(keys);
        attention.add_tile(
            keys,
            [&](int row) { return row <= latest && (Spec::window == 0 || latest - row < Spec::window); },
            [&] { return keys + Shape::tile_bytes; });
      }
      block_.ring.release(stage.index);
    }
    if (block_.warp < active_warps) attention.store();
  }

  void send_records() const {
#pragma unroll 1
    for (u32 item = threadIdx.x; item < Shape::group * dim / 4; item += worker_threads) {
      const int head = item / (dim / 4);
      const int first_dim = item % (dim / 4) * 4;
      const Partial total = merge_partials<attention_warps>(
          min(share_.tiles.count, attention_warps), 1,
          [&](int warp) { return Partial::load<dim>(scratch().records[warp][head], first_dim); });
      PartialPlace<Spec>{block_, share_.split, share_.head * Shape::group + head, first_dim}.put(block_,
                                                                                                 total);
    }
  }

  Block& block_;
  const AttentionOperands& layer_;
  KeyShare share_ = Shape::share(block_.position);
};

template <class Spec>
struct Attend : AttentionOperands {
  KJIT_CONSTANT Phase name = Phase::attend;

  /// The step's own key is still to be made. It and the rest of its tile become zeros.
  void load(Block& block) const {
    using Shape = AttentionShape<Spec>;
    using Copier = TileCopier<Spec>;
    const Copier copier;
    const KeyShare share = Shape::share(block.position);
#pragma unroll 1
    for (int done = 0; done < share.tiles.count; done += Shape::stage_tiles) {
      const Stage stage = block.ring.claim();
#pragma unroll 1
      for (int i = 0; i < min(share.tiles.count - done, Shape::stage_tiles); ++i) {
        const int key = (share.tiles.first + done + i) * tile_keys + Copier::own_row();
        const i64 first = Shape::row_of(*this, share.head, key) * Spec::head_dim + Copier::own_dim();
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          const bf16* piece = static_cast<const bf16*>(half == 0 ? keys : values) + first;
#pragma unroll
          for (int row = 0; row < tile_keys; row += Copier::rows_at_once)
            copier.copy(stage.address + (2 * i + half) * Shape::tile_bytes, row, piece + row * Spec::head_dim,
                        row < block.position - key);
        }
      }
      stage.full.arrive_after_copies();
    }
  }

  void work(Block& block) const { SplitAttention<Spec>{block, *this}.run(); }
};

}  // namespace kjit::device::megakernel
