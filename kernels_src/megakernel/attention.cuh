// The phases of an attention mixer.
#pragma once

#include "../attention/warp_attention.cuh"
#include "inputs.cuh"
#include "projection.cuh"

namespace kjit::device::megakernel {

/// A Partial on its way. The first two of every four sums lie together, so that a warp's stores fill cache
/// lines.
class PartialPlace {
 public:
  PartialPlace(const Block& block, int split, int head, int first_dim)
      : record_{block.p.channels.partials +
                (split * Config::kv_heads * AttentionShape::group + head) * record_packets(Config::head_dim)},
        first_dim_{first_dim} {}

  void put(const Block& block, const Partial& part) const {
    const auto send_two = [&](int i, float a, float b) {
      send(pair(i), block.phase, {__float_as_uint(a), __float_as_uint(b)});
    };
    send_two(0, part.sum.x, part.sum.y);
    send_two(1, part.sum.z, part.sum.w);
    if (first_dim_ == 0) send_two(2, part.level, part.weight);
  }

  Partial take(const Block& block) const {
    const auto got = receive<3>(block.p, block.phase - 1, [&](int i) { return pair(i); });
    const auto at = [&](int i) { return __uint_as_float(i % 2 == 0 ? got[i / 2].x : got[i / 2].y); };
    return {{at(0), at(1), at(2), at(3)}, at(4), at(5)};
  }

 private:
  Packet* pair(int i) const { return record_ + i * Config::head_dim / 2 + (i < 2 ? first_dim_ / 2 : 0); }

  Packet* record_;
  int first_dim_;
};

/// A block attends for the query heads of one KV head, over its split of the keys, and sends a Partial's
/// record for each. The block with the latest keys also makes the step's own, and caches it.
class SplitAttention {
  using Shape = AttentionShape;
  using Heads = Shape::Heads;
  KJIT_CONSTANT int dim = Config::head_dim;
  KJIT_CONSTANT int head_pitch = sizeof(Heads::Exchange) / sizeof(bf16) / Heads::heads;
  KJIT_CONSTANT int key_tile = Shape::query_tiles;
  KJIT_CONSTANT int value_tile = key_tile + 1;

 public:
  SplitAttention(Block& block, const AttentionLayer& layer, const KeyShare& share)
      : block_{block}, layer_{layer}, share_{share} {}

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
  bf16* heads_of(int tile) const { return reinterpret_cast<bf16*>(block_.shared.heads[tile]); }

  /// Copies `count` heads, from an element of the projection on.
  void receive_heads(int first, int count, bf16* to) const {
    constexpr int fours = dim / 4;
    const auto head_of = [](int i) { return (i * warp_size + lane()) / fours; };
    const auto dim_of = [](int i) { return (i * warp_size + lane()) % fours * 4; };
    const auto got =
        receive<ceil_div(Heads::heads * fours, warp_size)>(block_.p, block_.phase - 1, [&](int i) {
          return four_at(block_.p.channels.projected, first + head_of(i) * Shape::query_stride + dim_of(i),
                         head_of(i) < count);
        });
#pragma unroll
    for (int i = 0; i < got.size; ++i) {
      if (head_of(i) < count) *reinterpret_cast<Four*>(to + head_of(i) * head_pitch + dim_of(i)) = got[i];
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
    const auto weights = Heads::load_weights<Config::one_plus>(
        static_cast<const bf16*>(is_query ? layer_.query_norm : layer_.key_norm), true);
    ChunkRotator<Config> rotator;
    rotator.prepare(Heads::lane());
    receive_heads(first, count, heads_of(tile));
    block_.mark(&Span::has_inputs);

    Heads heads{0, count};
    heads.load({heads_of(tile), 0, head_pitch}, 0, true);
    if (tile != value_tile) {
      __syncwarp();
      if constexpr (Config::head_norms) heads.normalize<Config::one_plus>(Config::epsilon, weights);
      heads.rotate(rotator, block_.position, block_.shared.heads[tile]);
      __syncwarp();
      heads.publish(block_.shared.heads[tile]);
    }
    if (!is_query)
      heads.store({tile == key_tile ? layer_.keys : layer_.values, dim, 0},
                  i64{share_.head} * block_.p.context + block_.position, true);
  }

  /// Puts the step's key and value in the row that the loader left empty.
  void insert_latest(u32 keys) const {
    if (lane() < dim / 8) {
      const u32 place = keys + TilePlace<Config>{block_.position % tile_keys, 16 * lane()}.in(0, 0, 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<uint4*>(__cvta_shared_to_generic(place + i * Shape::tile_bytes)) =
            reinterpret_cast<const uint4*>(heads_of(key_tile + i))[lane()];
      }
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // the copy engine writes here next
    __syncwarp();
  }

  /// The first few workers take the tiles in turn.
  void attend() const {
    const int active_warps = min(share_.tiles.count, attention_warps);
    WarpAttention<Config> attention{heads_of(0) + quad() * head_pitch, head_pitch,
                                    block_.warp < active_warps ? Shape::group : 0, Config::attention_scale,
                                    block_.shared.records[block_.warp % attention_warps]};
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
            keys, [&](int row) { return row <= latest; }, [&] { return keys + Shape::tile_bytes; });
      }
      __syncwarp();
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
          [&](int warp) { return Partial::load<dim>(block_.shared.records[warp][head], first_dim); });
      PartialPlace{block_, share_.split, share_.head * Shape::group + head, first_dim}.put(block_, total);
    }
  }

  Block& block_;
  const AttentionLayer& layer_;
  KeyShare share_;
};

/// The heads' outputs are spread over the grid in fours, and neighbouring threads take the splits of one
/// four.
inline void merge_splits(Block& block, int splits) {
  constexpr int dim = Config::head_dim;
  constexpr int fours = AttentionShape::outputs / 4;
  const Share share = Share::of(fours, Share::size_for(fours, Config::blocks, 1), block_index());
  const int log_lanes = min(32 - __clz(splits - 1), 5);
#pragma unroll 1
  for (int done = 0; done + (block.warp * warp_size >> log_lanes) < share.count;
       done += worker_threads >> log_lanes) {
    const int own = done + (threadIdx.x >> log_lanes);
    const u32 first = 4 * (share.first + own);
    const bool sends = own < share.count && (threadIdx.x & ((1 << log_lanes) - 1)) == 0;
    Array<float, 4> factors{1, 1, 1, 1};
    if constexpr (Config::gated_attention) {
      const int first_gate = first / dim * 2 * dim + dim + first % dim;
      factors = widen(receive<1>(block.p, block.phase - 2, [&](int /*i*/) {
        return four_at(block.p.channels.projected, first_gate, sends);
      })[0]);
      for (float& factor : factors.values) factor = sigmoid(factor);
    }
    const Partial total = merge_partials<1>(own < share.count ? splits : 0, 1 << log_lanes, [&](int split) {
      return PartialPlace(block, split, first / dim, first % dim).take(block);
    });
    block.mark(&Span::has_inputs);
    const float4 exact = total.output();
    Array<float, 4> outputs = widen(narrow({exact.x, exact.y, exact.z, exact.w}));
#pragma unroll
    for (int e = 0; e < 4; ++e) outputs[e] *= factors[e];
    if (sends) send(block.p.channels.mixed + first / 2, block.phase, narrow(outputs));
  }
}

inline void attention_mixer(Block& block, const Layer& layer, const KeyShare& share) {
  using Shape = AttentionShape;
  const Channels& channels = block.p.channels;
  block.run(Phase::mixer_in, [&] {
    project_into<Shape::In>(block, NormedHidden{layer.mixer_norm}, layer.mixer_in.bias, channels.projected);
  });
  block.run(Phase::attend, [&] { SplitAttention{block, layer.attention, share}.run(); });
  block.run(Phase::merge, [&] { merge_splits(block, share.splits); });
  block.run(Phase::mixer_out, [&] {
    project_onto_hidden<Shape::Out>(block, PlainInputs<Shape::outputs>{channels.mixed}, layer.mixer_out.bias);
  });
}

}  // namespace kjit::device::megakernel
