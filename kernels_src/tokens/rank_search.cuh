// One block cannot read a whole row quickly, so it searches the groups' best tokens first, and then reads
// only the groups that may matter.
#pragma once

#include "groups.cuh"
#include "histogram.cuh"

namespace kjit::device {

/// A block's search of one row. It starts with every ranked token kept, and each cut keeps fewer.
class RankSearch {
 public:
  struct Shared {
    Histogram histogram;
    u16 shortlist[groups];
    int listed;
  };

  RankSearch(const SampleParams& p, Shared& shared) : p_{p}, shared_{shared} {
    Array<Group, own_groups> own;
    float best = no_logit();
#pragma unroll
    for (int i = 0; i < own_groups; ++i) {
      own[i] = group_of(i) < groups ? p.groups[i64{blockIdx.x} * groups + group_of(i)] : Group{no_logit()};
      best = max(best, own[i].best);
    }
    highest_ = across_block(best, Larger{});
#pragma unroll
    for (int i = 0; i < own_groups; ++i) {
      best_ranks_[i] = rank(own[i].best);
      if (best_ranks_[i] <= last_) own_mass_ += mass_of(best_ranks_[i], own[i].mass);
    }
  }

  Cutoff cutoff() const { return {highest_, last_}; }

  void keep_count(int count) {
    keep_reaching(count, [](u32 /*rank*/) { return u64{1}; });
    if (p_.top_p == 1) return;
    own_mass_ = 0;
    for_each_listed([&](u32 rank) { own_mass_ += mass_of(rank); });
  }

  void keep_share(double share) {
    const u64 total = across_block(own_mass_, Plus{});
    keep_reaching(max(__double2ull_ru(share * total), 1ULL), [](u32 rank) { return mass_of(rank); });
  }

 private:
  KJIT_CONSTANT int own_groups = ceil_div(groups, cutoff_threads);

  static int group_of(int own) { return own * cutoff_threads + threadIdx.x; }
  u32 rank(float logit) const { return rank_of(logit, highest_, p_.inverse_temperature); }

  /// Cuts at the first rank at which the tokens' weights reach `goal`, if they do.
  template <class Weight>
  void keep_reaching(u64 goal, const Weight& weight_of) {
    Histogram& histogram = shared_.histogram;
    const auto add_coarse = [&](u32 rank) { histogram.add(rank / rank_bins, weight_of(rank)); };
    const auto cut_in = [&](u32 coarse, u32 fine) { last_ = min(last_, coarse * rank_bins + fine); };

    // All tokens reach the goal no later than the groups' best alone do.
    const auto bound = histogram.first_reaching(
        goal, [&] { for_each_best([&](u32 rank, int /*group*/) { add_coarse(rank); }); });
    cut_in(bound.bin, rank_bins - 1);
    list_groups();
    const auto coarse = histogram.first_reaching(goal, [&] { for_each_listed(add_coarse); });
    const auto add_fine = [&](u32 rank) {
      if (rank / rank_bins == coarse.bin) histogram.add(rank % rank_bins, weight_of(rank));
    };
    cut_in(coarse.bin, histogram.first_reaching(coarse.left, [&] { for_each_listed(add_fine); }).bin);
  }

  /// Visits the rank and the group of each group's best token, if that is kept.
  template <class Visit>
  void for_each_best(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < own_groups; ++i) {
      if (best_ranks_[i] <= last_) visit(best_ranks_[i], group_of(i));
    }
  }

  void list_groups() {
    if (threadIdx.x == 0) shared_.listed = 0;
    __syncthreads();
    for_each_best([&](u32 /*rank*/, int group) { shared_.shortlist[atomicAdd(&shared_.listed, 1)] = group; });
  }

  /// Visits the rank of each kept token. Lanes take neighbouring groups, whose loads coalesce.
  template <class Visit>
  void for_each_listed(const Visit& visit) const {
    constexpr int slices = 8;
    const int warp = threadIdx.x / warp_size;
#pragma unroll 1
    for (int i = warp / slices * warp_size + lane_index(); i < shared_.listed; i += cutoff_threads / slices) {
      for_each_member<slices>(p_, blockIdx.x, shared_.shortlist[i], warp % slices,
                              [&](float logit, int /*token*/) {
                                if (rank(logit) <= last_) visit(rank(logit));
                              });
    }
  }

  const SampleParams& p_;
  Shared& shared_;
  float highest_;
  u32 last_ = unranked - 1;  // the last rank that is kept
  Array<u32, own_groups> best_ranks_;
  u64 own_mass_ = 0;  // this thread's part of the kept tokens'
};

}  // namespace kjit::device
