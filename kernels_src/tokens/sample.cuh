// A draw from a softmax is the argmax of the scaled logits plus Gumbel noise. Top-k and top-p only set the
// last rank that takes part. All sums are of integers, so a seed gives the same token on every run.

#include "../common/dependent_launch.cuh"
#include "../common/standing.cuh"
#include "rank_search.cuh"

namespace kjit::device {

/// A block for each part of each row.
extern "C" __global__ void sample_groups(const __grid_constant__ SampleParams p) {
  if (!Config::random) return;
  const Part part;
  allow_next_kernel();
  wait_for_previous_kernel();
  float best = no_logit();
  part.for_each_logit(p, [&](float logit, int /*token*/) { best = max(best, logit); });
  best = Part::across_slices(best, Larger{});
  u64 mass = 0;
  if (p.top_k == 0) {
    part.for_each_logit(
        p, [&](float logit, int /*token*/) { mass += mass_of(rank_of(logit, best, p.inverse_temperature)); });
    mass = Part::across_slices(mass, Plus{});
  }
  if (threadIdx.x < warp_size) p.groups[i64{part.row} * groups + part.group] = {best, __ull2float_rn(mass)};
}

/// A block for each row.
extern "C" __global__ void __launch_bounds__(cutoff_threads)
    sample_cutoff(const __grid_constant__ SampleParams p) {
  if (!Config::random) return;
  __shared__ RankSearch::Shared shared;
  allow_next_kernel();
  wait_for_previous_kernel();
  RankSearch search{p, shared};
  if (p.top_k > 0) search.keep_count(p.top_k);
  if (p.top_p < 1) search.keep_share(p.top_p);
  if (threadIdx.x == 0) p.cutoffs[blockIdx.x] = search.cutoff();
}

/// A block for each part of each row.
extern "C" __global__ void sample_parts(const __grid_constant__ SampleParams p) {
  const Part part;
  allow_next_kernel();
  wait_for_previous_kernel();
  const Noise noise{p.seed, p.positions[part.row], part.row};
  const Cutoff cutoff = p.cutoffs != nullptr ? p.cutoffs[part.row] : Cutoff{0, unranked};
  u64 best = 0;
  part.for_each_logit(p, [&](float score, int token) {
    if (Config::random && p.inverse_temperature > 0) {
      if (rank_of(score, cutoff.highest, p.inverse_temperature) > cutoff.rank) return;
      score = score * p.inverse_temperature -
              logf(-log1pf(-fminf((noise[token] + 0.5F) * 0x1p-32F, 0x1.fffffep-1F)));
    }
    best = max(best, standing(score, token));
  });
  best = Part::across_slices(best, Larger{});
  if (threadIdx.x >= warp_size) return;
  best = best_in_warp(best);
  if (threadIdx.x == 0) p.best[blockIdx.x] = best;
}

/// A warp for each row.
extern "C" __global__ void sample_finish(const __grid_constant__ SampleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  u64 best = 0;
#pragma unroll
  for (int i = 0; i < ceil_div(Config::parts, warp_size); ++i)
    best =
        max(best, p.best[blockIdx.x * Config::parts + min(i * warp_size + threadIdx.x, Config::parts - 1)]);
  best = best_in_warp(best);
  if (threadIdx.x == 0) p.tokens[blockIdx.x] = token_of(best);
}

}  // namespace kjit::device
