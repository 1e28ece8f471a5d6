// Work on a model's rows of logits, which are padded to a multiple of 8.

#include "../common/dependent_launch.cuh"
#include "../common/four.cuh"
#include "../common/standing.cuh"
#include "row_score.h"

namespace kjit::device {

/// Calls `visit(token, logit, other's logit)` for this thread's part of two rows.
template <class Visit>
void for_each_logit(const float* row, const float* other, const Visit& visit) {
#pragma unroll 4
  for (int first = 4 * threadIdx.x; first < Config::vocabulary; first += 4 * score_threads) {
    const auto own = Four<float>::at(row, first);
    const auto others = Four<float>::at(other, first);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (first + e < Config::vocabulary) visit(first + e, own[e], others[e]);
    }
  }
}

template <class T, class Combine>
T across_block(T value, const Combine& combine) {
  __shared__ T of_warps[score_threads / warp_size];
  value = across_lanes<1, warp_size>(value, combine);
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / warp_size] = value;
  __syncthreads();
  return across_lanes<1, warp_size>(of_warps[lane_index()], combine);
}

/// NaN, if a row has one or has no finite logit.
inline RowScore score_row(const float* row, const float* other, int next_token) {
  u64 best = 0;
  u64 others_best = 0;
  for_each_logit(row, other, [&](int token, float own, float others) {
    best = max(best, standing(own, token));
    others_best = max(others_best, standing(others, token));
  });
  const int top = max(token_of(across_block(best, Larger{})), 0);
  const int others_top = max(token_of(across_block(others_best, Larger{})), 0);
  const float level = row[top];
  const float others_level = other[others_top];

  float weight = 0;
  float others_weight = 0;
  float gap = 0;
  for_each_logit(row, other, [&](int /*token*/, float own, float others) {
    const float term = __expf(others - others_level);
    weight += __expf(own - level);
    others_weight += term;
    if (term > 0) gap += term * (others - others_level - (own - level));
  });
  weight = across_block(weight, Plus{});
  others_weight = across_block(others_weight, Plus{});
  return {row[next_token] - level - logf(weight),
          across_block(gap, Plus{}) / others_weight + logf(weight / others_weight), top == others_top};
}

}  // namespace kjit::device

/// A row for each `blockIdx.x`.
extern "C" __global__ void cap_logits(float* logits) {
  using namespace kjit::device;
  allow_next_kernel();
  wait_for_previous_kernel();
  float* row = logits + i64{blockIdx.x} * Config::row_pitch;
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < Config::vocabulary; i += gridDim.y * blockDim.x)
    row[i] = Config::Score::apply({}, row[i]);
}

extern "C" __global__ void __launch_bounds__(kjit::device::score_threads)
    score_rows(const float* logits, const float* others, const int* next_tokens,
               kjit::device::RowScore* scores) {
  const auto first = kjit::device::i64{blockIdx.x} * Config::row_pitch;
  const auto score = kjit::device::score_row(logits + first, others + first, next_tokens[blockIdx.x]);
  if (threadIdx.x == 0) scores[blockIdx.x] = score;
}
