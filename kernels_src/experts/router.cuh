// A warp chooses one token's experts. Each thread has a run of their logits.
#pragma once

#include "../common/reduce.cuh"

namespace kjit::device {

struct Pick {
  int expert;
  float weight;
};

template <class Config, int Run = ceil_div(Config::experts, warp_size)>
class Router {
 public:
  using Floats = Array<float, Run>;

  static int expert_of(int i) { return lane_index() * Run + i; }
  static bool exists(int i) { return expert_of(i) < Config::experts; }

  /// What the thread's experts have of their own.
  struct Terms {
    Terms(const float* all_biases, const float* all_scales) {
#pragma unroll
      for (int i = 0; i < Run; ++i) {
        if (Config::bias && exists(i)) bias[i] = all_biases[expert_of(i)];
        if (Config::scales && exists(i)) scales[i] = all_scales[expert_of(i)];
      }
    }

    Floats bias{};
    Floats scales{};
  };

  /// Lane i gets the i-th best.
  static Pick choose(const Floats& logits, const Terms& terms) {
    const Floats shares = shares_of(logits);
    Ranks ranks;
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      // Logits are in the order of their shares, and keep apart what those round together.
      constexpr bool by_logit = !Config::bias && Config::group_best == 1;
      ranks[i] = exists(i) ? rank_of(by_logit ? logits[i] : shares[i] + terms.bias[i]) : none;
    }
    if constexpr (Config::top_groups < Config::groups) keep_best_groups(ranks);

    Pick pick{};
#pragma unroll
    for (int turn = 0; turn < Config::top_k; ++turn) {
      const int expert = take_best(ranks).index;
      if (lane_index() == turn) pick.expert = expert;
    }
    pick.weight = of_pick(shares, pick);
    if (Config::normalize) pick.weight /= across_lanes<1, warp_size>(pick.weight, Plus{}) + 1e-20F;
    if (Config::scales) pick.weight *= of_pick(terms.scales, pick);
    return {pick.expert, pick.weight * Config::scale};
  }

 private:
  using Ranks = Array<u32, Run>;

  KJIT_CONSTANT u32 none = 0;
  KJIT_CONSTANT u32 sign = 0x80000000;
  KJIT_CONSTANT int group_size = Config::experts / Config::groups;

  static float of_pick(const Floats& values, Pick pick) {
    float found = 0;
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      const float value = __shfl_sync(all_lanes, values[i], pick.expert / Run);
      if (lane_index() < Config::top_k && pick.expert % Run == i) found = value;
    }
    return found;
  }

  /// The sum gives a zero and a NaN their positive forms.
  static u32 rank_of(float score) {
    const u32 bits = __float_as_uint(__fadd_rn(score, 0));
    return (bits & sign) != 0 ? ~bits : bits | sign;
  }

  static float score_of(u32 rank) { return __uint_as_float((rank & sign) != 0 ? rank ^ sign : ~rank); }

  static Floats shares_of(Floats x) {
    if constexpr (Config::sigmoid) {
#pragma unroll
      for (float& value : x.values) value = 1 / (1 + expf(-value));
    } else {
      u32 highest = none;
#pragma unroll
      for (int i = 0; i < Run; ++i) highest = max(highest, exists(i) ? rank_of(x[i]) : none);
      const float level = score_of(__reduce_max_sync(all_lanes, highest));
#pragma unroll
      for (int i = 0; i < Run; ++i) x[i] = exists(i) ? expf(x[i] - level) : 0;
      const float total = across_lanes<1, warp_size>(halving_sum(x), Plus{});
#pragma unroll
      for (float& value : x.values) value /= total;
    }
    return x;
  }

  struct Best {
    int index;
    u32 rank;
  };

  /// The first of the warp's best, which then has no rank.
  template <int Count>
  static Best take_best(Array<u32, Count>& ranks) {
    Best own{0, ranks[0]};
#pragma unroll
    for (int i = 1; i < Count; ++i) {
      if (ranks[i] > own.rank) own = {i, ranks[i]};
    }
    const u32 rank = __reduce_max_sync(all_lanes, own.rank);
    const int index = __reduce_min_sync(all_lanes, own.rank == rank ? lane_index() * Count + own.index : ~0U);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (lane_index() * Count + i == index) ranks[i] = none;
    }
    return {index, rank};
  }

  static void keep_best_groups(Ranks& ranks) {
    Array<u32, 1> of_group{none};
#pragma unroll 4
    for (int group = 0; group < Config::groups; ++group) {
      Ranks members;
#pragma unroll
      for (int i = 0; i < Run; ++i) members[i] = expert_of(i) / group_size == group ? ranks[i] : none;
      float score = score_of(take_best(members).rank);
      if (Config::group_best == 2) score += score_of(take_best(members).rank);
      if (lane_index() == group) of_group[0] = rank_of(score);
    }
    u32 kept = 0;
#pragma unroll
    for (int turn = 0; turn < Config::top_groups; ++turn) kept |= 1U << take_best(of_group).index;
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      if (exists(i) && (kept >> expert_of(i) / group_size) % 2 == 0) ranks[i] = none;
    }
  }
};

}  // namespace kjit::device
