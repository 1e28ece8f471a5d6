// Joins attention over the splits of the keys.
#pragma once

#include "../attention/partial.cuh"
#include "../common/activation.cuh"
#include "attention_shape.cuh"
#include "exchange.cuh"

namespace kjit::device::megakernel {

/// Where a Partial travels. The first two of every four sums lie together, so that a warp's stores fill
/// lines.
template <class Spec>
class PartialPlace {
 public:
  PartialPlace(const Block& block, int split, int head, int first_dim)
      : record_{block.p.channels[partials_channel] +
                (split * Spec::kv_heads * Spec::heads_per_block + head) * record_packets(Spec::head_dim)},
        first_dim_{first_dim} {}

  void put(const Block& block, const Partial& part) const {
    send(pair(0), block.phase, float2{part.sum.x, part.sum.y});
    send(pair(1), block.phase, float2{part.sum.z, part.sum.w});
    if (first_dim_ == 0) send(pair(2), block.phase, float2{part.level, part.weight});
  }

  Partial take(const Block& block) const {
    const auto got = receive<float2, 3>(block.p, block.phase - 1, [&](int i) { return pair(i); });
    return {{got[0].x, got[0].y, got[1].x, got[1].y}, got[2].x, got[2].y};
  }

 private:
  Packet* pair(int i) const { return record_ + i * Spec::head_dim / 2 + (i < 2 ? first_dim_ / 2 : 0); }

  Packet* record_;
  int first_dim_;
};

/// What the four outputs from `first` on are multiplied by.
template <class Spec>
Array<float, 4> output_gates(const Block& block, u32 first, bool wanted) {
  constexpr int dim = Spec::head_dim;
  if (!Spec::gated) return {1, 1, 1, 1};
  const Packet* place = four_at(block, projected_channel, first / dim * 2 * dim + dim + first % dim, wanted);
  const auto gates = receive<Four<bf16>, 1>(block.p, block.phase - 2, [&](int /*i*/) { return place; })[0];
  return {sigmoid(gates[0]), sigmoid(gates[1]), sigmoid(gates[2]), sigmoid(gates[3])};
}

/// The heads' outputs are spread over the grid in fours, and neighbouring threads take the splits of one
/// four.
template <class Spec>
void merge_splits(Block& block, int splits) {
  constexpr int fours = AttentionShape<Spec>::outputs / 4;
  const Share share = Share::of(fours, Share::size_for(fours, Config::blocks, 1), block_index());
  const int log_lanes = min(32 - __clz(splits - 1), 5);
  const int first_of_warp = block.warp * warp_size >> log_lanes;
#pragma unroll 1
  for (int done = 0; done + first_of_warp < share.count; done += worker_threads >> log_lanes) {
    const int own = done + (threadIdx.x >> log_lanes);
    const u32 first = 4 * (share.first + own);
    const bool sends = own < share.count && (threadIdx.x & ((1 << log_lanes) - 1)) == 0;
    Array<float, 4> gated = output_gates<Spec>(block, first, sends);
    const Partial total = merge_partials<1>(own < share.count ? splits : 0, 1 << log_lanes, [&](int split) {
      return PartialPlace<Spec>(block, split, first / Spec::head_dim, first % Spec::head_dim).take(block);
    });
    block.mark(&Span::has_inputs);
    const Four<bf16> outputs = total.output<bf16>();
#pragma unroll
    for (int e = 0; e < 4; ++e) gated[e] *= outputs[e];
    if (sends) send(four_at(block, mixed_channel, first), block.phase, Four<bf16>::round(gated));
  }
}

template <class Spec>
struct Merge {
  KJIT_CONSTANT Phase name = Phase::merge;

  void load(Block& /*block*/) const {}
  void work(Block& block) const {
    merge_splits<Spec>(block, AttentionShape<Spec>::share(block.position).splits);
  }
};

}  // namespace kjit::device::megakernel
