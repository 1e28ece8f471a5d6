// The gated delta rule: token by token for a few, and in chunks on tensor cores for more.

#include "../common/dependent_launch.cuh"
#include "prepare.cuh"
#include "scan.cuh"
#include "strip.cuh"

namespace kjit::device {

extern "C" __global__ void __launch_bounds__(warp_size)
    delta_rule(const __grid_constant__ DeltaRuleParams p) {
  using Strip = StateStrip<Config>;
  const int head = blockIdx.x / Strip::per_head;
  const int column = blockIdx.x % Strip::per_head * delta_step_columns;
  Strip strip{p.state.row<float>(head, 0) + column, p.state.inner_stride};
  allow_next_kernel();
  strip.prefetch();
  prefetch_into_l2((threadIdx.x == 0 ? p.a_log : p.dt_bias) + head);
  wait_for_previous_kernel();
  strip.load();
#pragma unroll 1
  for (int token = 0; token < p.tokens; ++token) {
    const Four<bf16> outputs =
        strip.step(p.query.row<const bf16>(token, key_head_of<Config>(head)),
                   p.key.row<const bf16>(token, key_head_of<Config>(head)),
                   p.value.row<const bf16>(token, head) + column, Gates::of(p, token, head));
    if (threadIdx.x < 2)
      reinterpret_cast<Four<bf16>*>(p.output.row<bf16>(token, head) + column)[threadIdx.x] = outputs;
  }
  strip.store();
}

extern "C" __global__ void __launch_bounds__(warp_size)
    delta_rule_prepare(const __grid_constant__ DeltaRuleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  ChunkPreparer<Config>::run(p, blockIdx.x / Config::value_heads, blockIdx.x % Config::value_heads);
}

extern "C" __global__ void __launch_bounds__(Config::warps* warp_size)
    delta_rule_scan(const __grid_constant__ DeltaRuleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  ChunkScan<Config>{p}.run();
}

}  // namespace kjit::device
