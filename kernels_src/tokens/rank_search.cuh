// One block cannot read a whole row quickly, so it searches the groups' best tokens first, and then reads
// only the groups that may matter. If few of their tokens do, it reads only those from then on.
#pragma once

#include "groups.cuh"
#include "histogram.cuh"

namespace kjit::device {

/// A block's draw from one row. It starts with every ranked token kept, and each cut keeps fewer.
class RankSearch {
  KJIT_CONSTANT int most_finalists = 1792;  // what a block's static shared memory has room for

 public:
  /// A block of this size has few registers for each thread.
  struct Shared {
    alignas(RowLogits) u8 logits[sizeof(RowLogits)];
    Histogram histogram;
    u16 shortlist[groups];
    int listed;
    int finalists[most_finalists];
    int finalist_count;
  };

  RankSearch(const SampleParams& p, const RowDraw& draw, float highest, Shared& shared)
      : p_{p},
        logits_{*reinterpret_cast<RowLogits*>(shared.logits)},
        draw_{draw},
        highest_{highest},
        shared_{shared} {
    if (threadIdx.x != 0) return;
    logits_ = RowLogits::adjusted(p, blockIdx.x);
    shared_.finalist_count = 0;
  }

  int run() {
    const bool cuts = draw_.top_k > 0 || draw_.top_p < 1;
    Histogram::Crossing coarse{};
#pragma unroll 1
    for (by_mass_ = draw_.top_k == 0; cuts; by_mass_ = true) {
      coarse = cut_coarsely(by_mass_ ? max(__double2ull_ru(double{draw_.top_p} * kept_mass()), 1ULL)
                                     : draw_.top_k);
      if (by_mass_ || draw_.top_p == 1) break;
      cut_finely(coarse);
    }
    const float min_p = p_.min_ps[blockIdx.x];
    const u32 min_p_rank = min_p > 0 ? rank_of(logf(fminf(min_p, 1)), 0, 1) : unranked;

    // The exact edge matters only if the winner lies in its bin, which among many tokens is seldom.
#pragma unroll 1
    for (bool exact = !cuts || has_finalists_;; exact = true) {
      if (exact && cuts) cut_finely(coarse);
      const int token = draw_up_to(min(last_, min_p_rank));
      if (exact || token == no_token || rank(logits_[token]) / rank_bins < coarse.bin) return token;
      list_kept_groups();
    }
  }

 private:
  KJIT_CONSTANT int few_at_once = 2;  // loads of a thread, where the list is usually short

  /// The unnormalised probability of a rank, where that of rank 0 is `whole`. Integers add up in any order.
  static u64 mass_of(u32 rank, float whole = 0x1p40F) {
    return __float2ull_rn(whole * fast_exp2(rank * (-log2_e / int{ranks_per_unit})));
  }

  u32 rank(float logit) const { return rank_of(logit, highest_, draw_.inverse_temperature); }
  u64 weight_of(u32 rank) const { return by_mass_ ? mass_of(rank) : 1; }

  u64 kept_mass() const {
    u64 mass = 0;
    if (draw_.top_k > 0) {
      for_each_listed<few_at_once>(last_,
                                   [&](u32 rank, float /*logit*/, int /*token*/) { mass += mass_of(rank); });
    } else {
#pragma unroll
      for (const Group& group : OwnGroups{p_.groups}.values) {
        if (rank(group.best) <= last_) mass += mass_of(rank(group.best), 0x1p40F * group.mass);
      }
    }
    return across_block(mass, Plus{});
  }

  void cut_in(u32 coarse, u32 fine) { last_ = min(last_, coarse * rank_bins + fine); }

  /// Cuts after the first bin of ranks in which the tokens' weights reach `goal`, if they do.
  Histogram::Crossing cut_coarsely(u64 goal) {
    Histogram& histogram = shared_.histogram;
    int found = 0;
    if (!was_cut_) bound_by_groups(goal);
    const auto coarse = histogram.first_reaching(goal, [&] {
      for_each_listed(last_, [&](u32 rank, float /*logit*/, int token) {
        histogram.add(rank / rank_bins, weight_of(rank));
        if (was_cut_ || found > most_finalists) return;
        found = atomicAdd(&shared_.finalist_count, 1) + 1;
        if (found <= most_finalists) shared_.finalists[found - 1] = token;
      });
    });
    was_cut_ = true;
    has_finalists_ = shared_.finalist_count <= most_finalists;
    cut_in(coarse.bin, rank_bins - 1);
    return coarse;
  }

  /// All tokens reach the goal no later than the groups' best alone do.
  void bound_by_groups(u64 goal) {
    Histogram& histogram = shared_.histogram;
    const auto bound = histogram.first_reaching(goal, [&] {
#pragma unroll
      for (const Group& group : OwnGroups{p_.groups}.values) {
        if (const u32 own = rank(group.best); own <= last_) histogram.add(own / rank_bins, weight_of(own));
      }
    });
    cut_in(bound.bin, rank_bins - 1);
    list_kept_groups();
  }

  void cut_finely(Histogram::Crossing coarse) {
    const auto add = [&](u32 rank, auto... /*token*/) {
      if (rank / rank_bins == coarse.bin) shared_.histogram.add(rank % rank_bins, weight_of(rank));
    };
    cut_in(coarse.bin,
           shared_.histogram.first_reaching(coarse.left, [&] { for_each_listed(last_, add); }).bin);
  }

  int draw_up_to(u32 last) {
    if (!has_finalists_) list_contenders(last);
    u64 best = 0;
    for_each_listed<few_at_once>(last, [&](u32 /*rank*/, float logit, int token) {
      best = max(best, standing(draw_.score(logit, token), token));
    });
    return token_of(across_block(best, Larger{}));
  }

  /// Only a group whose leader may beat every leader that is kept need be read again.
  void list_contenders(u32 last) {
    float to_beat = impossible();
#pragma unroll
    for (const Group& group : OwnGroups{p_.groups}.values) {
      if (rank(__int_as_float(group.leader)) <= last) to_beat = fmaxf(to_beat, group.score);
    }
    to_beat = across_block(to_beat, Larger{});
    to_beat -= 2 * RowDraw::tolerance(to_beat);
    list_groups([&](const Group& group) { return rank(group.best) <= last && !(group.score < to_beat); });
  }

  template <class Wanted>
  void list_groups(const Wanted& wanted) {
    __syncthreads();
    if (threadIdx.x == 0) shared_.listed = 0;
    __syncthreads();
    const OwnGroups own{p_.groups};
#pragma unroll
    for (int i = 0; i < own.size; ++i) {
      if (wanted(own[i])) shared_.shortlist[atomicAdd(&shared_.listed, 1)] = own.number(i);
    }
    __syncthreads();
  }

  void list_kept_groups() {
    list_groups([&](const Group& group) { return rank(group.best) <= last_; });
  }

  /// Calls `visit(rank, logit, token)` up to a rank. Lanes take neighbouring groups, whose loads coalesce.
  template <int AtOnce = 8, class Visit>
  void for_each_listed(u32 last, const Visit& visit) const {
    if (has_finalists_) {
#pragma unroll 1
      for (int i = threadIdx.x; i < shared_.finalist_count; i += cutoff_threads) {
        const float logit = logits_[shared_.finalists[i]];
        if (rank(logit) <= last) visit(rank(logit), logit, shared_.finalists[i]);
      }
      return;
    }
    constexpr int slices = 64 / AtOnce;
    const int warp = threadIdx.x / warp_size;
#pragma unroll 1
    for (int i = warp / slices * warp_size + lane_index(); i < shared_.listed; i += cutoff_threads / slices) {
      for_each_batch<slices, AtOnce>(logits_, shared_.shortlist[i], warp % slices,
                                     [&](const auto& batch, int first, int stride) {
#pragma unroll
                                       for (int j = 0; j < batch.size; ++j) {
                                         if (rank(batch[j]) <= last)
                                           visit(rank(batch[j]), batch[j], first + j * stride);
                                       }
                                     });
    }
  }

  const SampleParams& p_;
  RowLogits& logits_;
  const RowDraw& draw_;
  float highest_;
  Shared& shared_;
  u32 last_ = unranked - 1;  // the last rank that is kept
  bool by_mass_ = false;     // or else tokens are counted
  bool was_cut_ = false;
  bool has_finalists_ = false;  // all the tokens that are kept, and then no group is read
};

}  // namespace kjit::device
