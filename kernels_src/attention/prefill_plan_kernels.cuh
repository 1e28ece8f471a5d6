// The kernels that run before and after a batch's jobs, for both prefill and latent attention.
#pragma once

#include "../common/dependent_launch.cuh"
#include "prefill_plan.cuh"

namespace kjit::device {

extern "C" __global__ void __launch_bounds__(prefill_plan_threads)
    prefill_attention_plan(const __grid_constant__ PrefillAttentionParams params) {
  __shared__ PrefillPlanner::Shared shared;
  allow_next_kernel();
  if (!params.side_by_side)
    wait_for_previous_kernel();  // a model's lengths are there from its first layer on
  PrefillPlanner{params, shared}.run();
  wait_for_previous_kernel();
}

extern "C" __global__ void __launch_bounds__(prefill_merge_threads)
    prefill_attention_merge(const __grid_constant__ PrefillAttentionParams params) {
  allow_next_kernel();
  // One block must wait, or the call could seem done before its jobs are.
  const u32 splits = __ldcg(&params.list.counts->splits);
  if (splits > 0 || blockIdx.x == 0) wait_for_previous_kernel();
  if (splits > 0) merge_prefill_parts(params, splits);
}

}  // namespace kjit::device
