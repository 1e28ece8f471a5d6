// An RMS norm of all heads at once, in place. Ranks add up their squares between the two kernels, which each
// have a block for a token's queries and one for its keys.

#include "../common/dependent_launch.cuh"
#include "../common/four.cuh"
#include "../common/reduce.cuh"
#include "joint_norm.h"

using namespace kjit::device;

inline Four<bf16>* own_fours(const JointNormParams& p) {
  return reinterpret_cast<Four<bf16>*>(static_cast<bf16*>(p.heads) + blockIdx.x * p.stride +
                                       blockIdx.y * p.widths[0]);
}

extern "C" __global__ void __launch_bounds__(joint_norm_threads)
    sum_joint_squares(const __grid_constant__ JointNormParams p) {
  __shared__ float terms[joint_norm_threads];
  allow_next_kernel();
  wait_for_previous_kernel();
  float sum = 0;
  for (int i = threadIdx.x; i < p.widths[blockIdx.y] / 4; i += joint_norm_threads) {
    const Four<bf16> x = own_fours(p)[i];
    sum += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
  }
  sum = group_sum<joint_norm_threads>(sum, terms);
  if (threadIdx.x == 0) p.squares[2 * blockIdx.x + blockIdx.y] = sum;
}

extern "C" __global__ void __launch_bounds__(joint_norm_threads)
    apply_joint_norm(const __grid_constant__ JointNormParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int width = p.widths[blockIdx.y];
  const float scale = rsqrtf(p.squares[2 * blockIdx.x + blockIdx.y] / (width * p.ranks) + p.epsilon);
  for (int i = threadIdx.x; i < width / 4; i += joint_norm_threads) {
    const Four<bf16> x = own_fours(p)[i];
    const auto weight = Four<bf16>::at(p.weights[blockIdx.y], 4 * i);
    own_fours(p)[i] = Four<bf16>::round({x[0] * scale * weight[0], x[1] * scale * weight[1],
                                         x[2] * scale * weight[2], x[3] * scale * weight[3]});
  }
}
