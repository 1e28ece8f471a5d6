#include "ops/norm/gated_norm.hpp"

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<GatedNormSpec>;

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
  require_range("heads", spec.heads, 1, max_heads);
  require_range("head_dim", spec.head_dim, 8, 2048);
  require_multiple("head_dim", spec.head_dim, 8);
  require_not_negative("epsilon", spec.epsilon);
  if (spec.sigmoid && spec.gelu)
    fail("gelu: it and sigmoid each take the place of silu, so give one of them");
  if (spec.gate_first && !spec.normalize) fail("gate_first: it needs normalize");
  const int threads = resolve(spec.tuning, 4);
  return {spec, threads, std::min(ceil_pow2(spec.head_dim / 8), warp_size)};
}

Program Self::program(const Plan& plan) {
  return program_of(plan.spec, "norm/gated_norm.cuh", Config{}.set("threads_per_row", plan.threads_per_row));
}

Launch<device::GatedNormParams> Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const std::int64_t tokens = TensorChecker::count("x", args.x, 0, max_tokens);
  const auto heads = [&](std::string_view argument, const auto& view) {
    return check.aligned_heads(argument, view, tokens, spec.heads, spec.head_dim);
  };
  const void* weight = TensorChecker{device.ordinal, DType::f32}.weight(
      "weight", args.weight, (spec.gate_first ? spec.heads : 1) * spec.head_dim, spec.normalize,
      "the spec's normalize is false");
  const device::GatedNormParams params{heads("x", args.x), heads("gate", args.gate),
                                       static_cast<const float*>(weight), heads("y", args.y),
                                       tokens * spec.heads};
  return {{.grid = ceil_div(params.rows * plan.threads_per_row, plan.threads),
           .block = plan.threads,
           .dependent = true},
          params};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(GatedNormSpec);
