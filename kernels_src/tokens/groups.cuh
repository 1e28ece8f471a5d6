// A row's tokens are dealt out in turn to groups, so that likely neighbours land in different ones.
#pragma once

#include "../common/standing.cuh"
#include "rows.cuh"

namespace kjit::device {

KJIT_CONSTANT int groups = Config::parts * warp_size;

inline Group no_group() { return {impossible(), 0, impossible(), no_token}; }

/// Calls `visit(logits, first token, stride)` for batches of every `Slices`th member of a group.
template <int Slices, int MostAtOnce = 8, class Visit>
void for_each_batch(const RowLogits& logits, int group, int slice, const Visit& visit) {
  constexpr int stride = Slices * groups;
  constexpr int batch = smaller(MostAtOnce, ceil_div(Config::vocabulary, stride));
#pragma unroll 1
  for (int first = group + slice * groups; first < Config::vocabulary; first += batch * stride)
    visit(logits.load<batch>(first, stride), first, stride);
}

/// A token's unnormalised probability, where that of `best` is 1.
inline float share_of(float logit, float best, float inverse_temperature) {
  return logit == best ? 1 : logit < best ? fast_exp2((logit - best) * (inverse_temperature * log2_e)) : 0;
}

/// Gathers a Group from slices, which it adds in one order whether warps share them out or one takes them
/// all.
class Summary {
 public:
  struct Leader {
    float score;
    int name;
  };

  /// No mass is kept for an `inverse_temperature` of 0.
  explicit Summary(float inverse_temperature) : inverse_temperature_{inverse_temperature} {}

  /// By the whole block, and for its first warp. `candidate(logit, token)` gives a token's score, and what
  /// stands for it if it leads.
  template <class Candidate>
  Group by_block(const RowLogits& logits, int group, const Candidate& candidate) const {
    return across_warps(of_slice(logits, group, warp_index(), candidate));
  }

  template <class Candidate>
  Group by_warp(const RowLogits& logits, int group, const Candidate& candidate) const {
    Group total = no_group();
#pragma unroll 1
    for (int slice = 0; slice < Config::warps; ++slice) add(total, of_slice(logits, group, slice, candidate));
    return total;
  }

 private:
  template <class Candidate>
  Group of_slice(const RowLogits& logits, int group, int slice, const Candidate& candidate) const {
    Group own = no_group();
    for_each_batch<Config::warps>(logits, group, slice, [&](const auto& batch, int first, int stride) {
      float best = own.best;
#pragma unroll
      for (int i = 0; i < batch.size; ++i) best = fmaxf(best, batch[i]);
      raise(own, best);
      if (inverse_temperature_ > 0) {
#pragma unroll
        for (int i = 0; i < batch.size; ++i)
          own.mass = __fadd_rn(own.mass, share_of(batch[i], best, inverse_temperature_));
      }
#pragma unroll
      for (int i = 0; i < batch.size; ++i) {
        const Leader leader = candidate(batch[i], first + i * stride);
        if (leader.score > own.score) own = {own.best, own.mass, leader.score, leader.name};
      }
    });
    return own;
  }

  Group across_warps(Group total) const {
    __shared__ Group slices[Config::warps * warp_size];
    __syncthreads();
    slices[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= warp_size) return total;
#pragma unroll
    for (int slice = 1; slice < Config::warps; ++slice) add(total, slices[slice * warp_size + threadIdx.x]);
    return total;
  }

  void add(Group& total, Group other) const {
    const float best = fmaxf(total.best, other.best);
    raise(total, best);
    raise(other, best);
    const bool leads =
        other.score > total.score || (other.score == total.score && other.leader < total.leader);
    total = {best, __fadd_rn(total.mass, other.mass), leads ? other.score : total.score,
             leads ? other.leader : total.leader};
  }

  void raise(Group& group, float best) const {
    group.mass = __fmul_rn(group.mass, share_of(group.best, best, inverse_temperature_));
    group.best = best;
  }

  float inverse_temperature_;
};

/// A thread's share of one row's groups, in a block of `cutoff_threads`.
struct OwnGroups : Array<Group, ceil_div(groups, cutoff_threads)> {
  explicit OwnGroups(const Group* of_all_rows) {
#pragma unroll
    for (int i = 0; i < size; ++i) {
      values[i] = number(i) < groups ? of_all_rows[i64{blockIdx.x} * groups + number(i)] : no_group();
    }
  }

  static int number(int own) { return own * cutoff_threads + threadIdx.x; }

  float best() const {
    float highest = impossible();
#pragma unroll
    for (const Group& group : values) highest = fmaxf(highest, group.best);
    return highest;
  }

  /// Of the best leader that stands below `limit`, where leaders are tokens.
  u64 standing_below(u64 limit) const {
    u64 highest = 0;
#pragma unroll
    for (const Group& group : values) {
      const u64 own = standing(group.score, group.leader);
      if (own < limit) highest = max(highest, own);
    }
    return highest;
  }
};

}  // namespace kjit::device
