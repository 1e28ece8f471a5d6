#include "ops/experts/route_experts.hpp"

#include "core/math.hpp"
#include "kernels_src/experts/experts_params.h"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<RouteExpertsSpec>;

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype);
  require_range("experts", spec.experts, 1, device::max_experts);
  require_range("top_k", spec.top_k, 1, std::min(spec.experts, warp_size));
  require_positive("scale", spec.scale);
  require_range("groups", spec.groups, 1, warp_size);
  require_groups("experts", spec.experts, "groups", spec.groups);
  const int group_size = spec.experts / spec.groups;
  require_range("top_groups", spec.top_groups, ceil_div(spec.top_k, group_size), spec.groups,
                "they must hold top_k experts");
  require_range("group_best", spec.group_best, 1, std::min(group_size, 2));
  const int threads = resolve(spec.tuning, 4);
  return {spec, threads};
}

Program Self::program(const Plan& plan) { return program_of(plan.spec, "experts/route_experts.cuh"); }

Launch<device::RouteExpertsParams> Self::bind(const Plan& plan, const Spec::Args& args,
                                              const Device& device) {
  const Spec& spec = plan.spec;
  const int tokens = TensorChecker::count("logits", args.logits, 0, max_tokens);
  TensorChecker floats{device.ordinal, DType::f32};
  const device::RouteExpertsParams params{
      TensorChecker{device.ordinal, spec.dtype}.table("logits", args.logits, tokens, spec.experts),
      TensorChecker{device.ordinal, DType::i32}.table("chosen", args.chosen, tokens, spec.top_k),
      floats.table("weights", args.weights, tokens, spec.top_k),
      static_cast<const float*>(
          floats.weight("bias", args.bias, spec.experts, spec.bias, "the spec's bias is false")),
      static_cast<const float*>(
          floats.weight("scales", args.scales, spec.experts, spec.scales, "the spec's scales is false")),
      tokens};
  return {{.grid = ceil_div(tokens, *spec.tuning.warps), .block = plan.threads, .dependent = true}, params};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(RouteExpertsSpec);
