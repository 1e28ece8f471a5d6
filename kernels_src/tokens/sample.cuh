// A draw from a softmax is the argmax of the scaled logits plus Gumbel noise. Top-k, top-p and min-p only set
// the last rank that takes part. Sums are of integers or in a fixed order, so a seed gives the same token on
// every run.

#include "../common/dependent_launch.cuh"
#include "log_probs.cuh"
#include "rank_search.cuh"

namespace kjit::device {

/// Finds a warp's worth of groups. `part` counts over all rows.
template <bool ByBlock>
void summarize(const SampleParams& p, int part) {
  using Leader = Summary::Leader;
  constexpr int few_tokens = 128;
  allow_next_kernel();
  wait_for_previous_kernel();
  const int row = part / Config::parts;
  const auto gather = [&](Group* found, Summary summary, const RowLogits& logits, const auto& candidate) {
    const int group = part % Config::parts * warp_size + lane_index();
    const Group own =
        ByBlock ? summary.by_block(logits, group, candidate) : summary.by_warp(logits, group, candidate);
    if (!ByBlock || threadIdx.x < warp_size) found[i64{row} * groups + group] = own;
  };
  const auto by_logit = [](float logit, int token) { return Leader{logit, token}; };
  const RowDraw draw{p, row};
  const RowLogits logits = RowLogits::adjusted(p, row);
  if (!Config::random || draw.is_greedy()) {
    gather(p.groups, Summary{0}, logits, by_logit);
  } else if (draw.top_k > 0 && draw.top_k <= few_tokens) {
    // So few groups are read again anyway, and no leader rules one out.
    gather(p.groups, Summary{0}, logits, [](float /*logit*/, int /*token*/) { return Leader{impossible()}; });
  } else {
    gather(p.groups, Summary{draw.top_k == 0 && draw.top_p < 1 ? draw.inverse_temperature : 0}, logits,
           [&](float logit, int token) {
             return Leader{draw.rough_score(logit, token), __float_as_int(logit)};
           });
  }
  if (Config::random && p.raw_groups != nullptr)
    gather(p.raw_groups, Summary{1}, RowLogits::raw(p, row), by_logit);
}

}  // namespace kjit::device

using namespace kjit::device;

KJIT_PART
/// For a few rows: a block for each part.
extern "C" __global__ void __launch_bounds__(Config::warps* warp_size)
    sample_groups(const __grid_constant__ SampleParams p) {
  summarize<true>(p, blockIdx.x);
}

/// For many: a warp for each.
extern "C" __global__ void __launch_bounds__(parts_per_block* warp_size)
    sample_groups_by_warps(const __grid_constant__ SampleParams p) {
  const int part = blockIdx.x * parts_per_block + warp_index();
  if (part < p.rows * Config::parts) summarize<false>(p, part);
}

KJIT_PART
/// A block for each row.
extern "C" __global__ void __launch_bounds__(cutoff_threads)
    sample_choose(const __grid_constant__ SampleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const OwnGroups own{p.groups};
  const RowDraw draw{p, blockIdx.x};
  int token = no_token;
  if (const i64 forced = Config::random && p.forced.data != nullptr ? p.forced[blockIdx.x] : -1;
      forced >= 0 && forced < Config::vocabulary) {
    token = forced;
  } else if (!Config::random || draw.is_greedy()) {
    token = token_of(across_block(own.standing_below(~0ULL), Larger{}));
  } else if (const float highest = across_block(own.best(), Larger{}); highest > impossible()) {
    __shared__ RankSearch::Shared shared;
    token = RankSearch{p, draw, highest, shared}.run();
  }
  if (threadIdx.x == 0) p.tokens[blockIdx.x] = token;
}

KJIT_PART
/// Likewise.
extern "C" __global__ void __launch_bounds__(cutoff_threads)
    sample_log_probs(const __grid_constant__ SampleParams p) {
  if (!Config::random) return;
  allow_next_kernel();
  wait_for_previous_kernel();
  const LogProbs log_probs{p};
  if (threadIdx.x == 0 && p.log_probs != nullptr)
    p.log_probs[blockIdx.x] = log_probs.of(p.tokens[blockIdx.x]);
  log_probs.store_top();
}
