// A warp for each token.

#include "../common/dependent_launch.cuh"
#include "route_experts_params.h"
#include "router.cuh"

namespace kjit::device {

extern "C" __global__ void __launch_bounds__(Config::warps* warp_size)
    route_experts(const __grid_constant__ RouteExpertsParams p) {
  using Own = Router<Config>;
  const int token = blockIdx.x * Config::warps + warp_index();
  allow_next_kernel();
  if (Config::bias && token == 0 && Own::exists(0)) prefetch_into_l2(p.bias + Own::expert_of(0));
  wait_for_previous_kernel();
  if (token >= p.tokens) return;
  Own::Floats logits;
#pragma unroll
  for (int i = 0; i < logits.size; ++i)
    logits[i] =
        to_float(*p.logits.row<const Config::Element>(token, min(Own::expert_of(i), Config::experts - 1)));
  const Pick pick = Own::choose(logits, {p.bias, p.scales});
  if (lane_index() >= Config::top_k) return;
  *p.chosen.row<int>(token, lane_index()) = pick.expert;
  *p.weights.row<float>(token, lane_index()) = pick.weight;
}

}  // namespace kjit::device
