#include "ops/rotary/rope.hpp"

#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<RopeSpec>;

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype);
  require_range("heads", spec.heads, 1, max_heads);
  require_range("head_dim", spec.head_dim, 2, max_head_dim);
  Rotary::resolve(spec, 2);
  const HeadShape head{spec.dtype, spec.head_dim};
  resolve_head_tuning(spec.tuning, head, spec.heads);
  return {spec, head.tiles(spec.heads, *spec.tuning.heads_per_thread)};
}

Program Self::program(const Plan& plan) {
  const Spec& spec = plan.spec;
  Config config;
  config.set("Element", spec.dtype)
      .set("heads", spec.heads)
      .set("heads_per_thread", *spec.tuning.heads_per_thread)
      .set("warps", *spec.tuning.warps);
  Rotary{spec}.configure(config);
  return jit::embedded_program("kjit/rotary/rope.cuh", std::move(config));
}

Launch<device::RopeParams> Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const std::int64_t tokens = TensorChecker::extent("x", args.x, 0);
  return {head_launch(spec.tuning, tokens, plan.tiles_per_token),
          {.x = check.heads("x", args.x, tokens, spec.heads, spec.head_dim),
           .y = check.heads("y", args.y, tokens, spec.heads, spec.head_dim),
           .positions = {check.indices("positions", args.positions, tokens), args.start_position},
           .tokens = tokens,
           .aligned = check.aligned()}};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(RopeSpec);
