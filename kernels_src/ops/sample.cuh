// A draw from a softmax is the argmax of the scaled logits plus Gumbel noise. Top-k and top-p only set the
// last rank that takes part. All sums are of integers, so a seed gives the same token on every run.

#include "../common/dependent_launch.cuh"
#include "../common/standing.cuh"
#include "sample_params.h"

namespace kjit::device {

inline float logit_at(const SampleParams& p, i64 row, int token) {
  return to_float(p.logits.row<const Config::Element>(row, 0)[token]);
}

inline u64 best_in_block(u64 own) {
  __shared__ u64 of_warps[warp_size];
  const int lane = lane_index();
  own = best_in_warp(own);
  if (lane == 0) of_warps[threadIdx.x / warp_size] = own;
  __syncthreads();
  return best_in_warp(lane < blockDim.x / warp_size ? of_warps[lane] : 0);
}

/// A block's search of one row, for the first rank at which the tokens' weights reach a goal.
class RankSearch {
 public:
  explicit RankSearch(const SampleParams& p) : p_{p} {
    u64 best = 0;
    for_each_logit([&](float logit, int token) { best = max(best, standing(logit, token)); });
    highest_ = logit_at(p, blockIdx.x, token_of(best_in_block(best)));
    own_best_ = best == 0 ? u32{unranked} : rank(logit_at(p, blockIdx.x, token_of(best)));
  }

  float highest() const { return highest_; }

  /// Among the ranks up to `last`. It gives that one if the goal is out of reach.
  template <class Weight, class Goal>
  u32 find(u32 last, const Weight& weight_of, const Goal& goal_for_total) const {
    return find_among(last, weight_of, goal_for_total, [&](const auto& visit) {
      if (own_best_ <= last) for_each_logit([&](float logit, int /*token*/) { visit(rank(logit)); });
    });
  }

  /// The rank of the kth token. That of the kth among the threads' best is no better, and rules most tokens
  /// out.
  u32 find_kth(u32 last, u64 k) const {
    const auto one = [](u32 /*rank*/) { return u64{1}; };
    const auto goal = [k](u64 /*total*/) { return k; };
    return find(find_among(last, one, goal, [&](const auto& visit) { visit(own_best_); }), one, goal);
  }

 private:
  u32 rank(float logit) const { return rank_of(logit, highest_, p_.inverse_temperature); }

  template <class Weight, class Goal, class Ranks>
  u32 find_among(u32 last, const Weight& weight_of, const Goal& goal_for_total,
                 const Ranks& for_each_rank) const {
    u64* bins = shared_bins();
    u32 found = 0;
    u64 goal = 0;
    for (int pass = 0; pass < 2; ++pass) {
      const bool coarse = pass == 0;
      for (int i = threadIdx.x; i < rank_bins; i += cutoff_threads) bins[i] = 0;
      __syncthreads();
      for_each_rank([&](u32 rank) {
        if (rank <= last && (coarse || rank / rank_bins == found))
          atomicAdd(&bins[coarse ? rank / rank_bins : rank % rank_bins], weight_of(rank));
      });
      accumulate(bins);
      if (coarse) goal = goal_for_total(bins[rank_bins - 1]);
      u32 bin = 0;
      for (int step = rank_bins / 2; step > 0; step /= 2) bin += bins[bin + step - 1] < goal ? step : 0;
      goal -= bin > 0 ? bins[bin - 1] : 0;
      found = found * rank_bins + bin;
      __syncthreads();
    }
    return min(found, last);
  }

  static u64* shared_bins() {
    __shared__ u64 bins[rank_bins];
    return bins;
  }

  template <class Visit>
  void for_each_logit(const Visit& visit) const {
    constexpr int batch = 8;
#pragma unroll 1
    for (int first = threadIdx.x; first < Config::vocabulary; first += batch * cutoff_threads) {
      Array<float, batch> logits;
#pragma unroll
      for (int i = 0; i < batch; ++i)
        logits[i] = logit_at(p_, blockIdx.x, min(first + i * cutoff_threads, Config::vocabulary - 1));
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i * cutoff_threads < Config::vocabulary) visit(logits[i], first + i * cutoff_threads);
      }
    }
  }

  /// Each bin becomes the sum up to it.
  static void accumulate(u64* bins) {
    for (u32 span = 1; span < rank_bins; span *= 2) {
      __syncthreads();
      for (u32 i = threadIdx.x; i < rank_bins / 2; i += cutoff_threads) {
        const u32 upper_half = 2 * (i & -span) + span;
        bins[upper_half + (i & (span - 1))] += bins[upper_half - 1];
      }
    }
    __syncthreads();
  }

  const SampleParams& p_;
  float highest_;
  u32 own_best_;  // the rank of this thread's best token
};

extern "C" __global__ void __launch_bounds__(cutoff_threads)
    sample_cutoff(const __grid_constant__ SampleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const RankSearch search{p};
  u32 last = unranked - 1;
  if (p.top_k > 0) last = search.find_kth(last, p.top_k);
  if (p.top_p < 1) {
    const auto mass = [](u32 rank) {
      return __float2ull_rn(0x1p40F * __expf(rank * (-1.0F / int{ranks_per_unit})));
    };
    last = search.find(last, mass, [&](u64 total) { return __double2ull_ru(double{p.top_p} * total); });
  }
  if (threadIdx.x == 0) p.cutoffs[blockIdx.x] = {search.highest(), last};
}

/// A block for each part of each row.
extern "C" __global__ void sample_parts(const __grid_constant__ SampleParams p) {
  const int row = blockIdx.x / Config::parts;
  allow_next_kernel();
  wait_for_previous_kernel();
  const Noise noise{p.seed, p.positions[row], row};
  const Cutoff cutoff = p.cutoffs != nullptr ? p.cutoffs[row] : Cutoff{0, unranked};
  constexpr int threads = Config::warps * warp_size;
  u64 best = 0;
#pragma unroll 8
  for (int token = blockIdx.x % Config::parts * threads + threadIdx.x; token < Config::vocabulary;
       token += Config::parts * threads) {
    float score = logit_at(p, row, token);
    if (rank_of(score, cutoff.highest, p.inverse_temperature) > cutoff.rank) continue;
    if (Config::random && p.inverse_temperature > 0)
      score = score * p.inverse_temperature -
              logf(-log1pf(-fminf((noise[token] + 0.5F) * 0x1p-32F, 0x1.fffffep-1F)));
    best = max(best, standing(score, token));
  }
  best = best_in_block(best);
  if (threadIdx.x == 0) p.best[blockIdx.x] = best;
}

/// A warp for each row.
extern "C" __global__ void sample_finish(const __grid_constant__ SampleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  u64 best = standing(__int_as_float(-1), 0);
#pragma unroll
  for (int i = 0; i < ceil_div(Config::parts, warp_size); ++i)
    best =
        max(best, p.best[blockIdx.x * Config::parts + min(i * warp_size + threadIdx.x, Config::parts - 1)]);
  best = best_in_warp(best);
  if (threadIdx.x == 0) p.tokens[blockIdx.x] = token_of(best);
}

}  // namespace kjit::device
