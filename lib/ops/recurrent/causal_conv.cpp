#include "ops/recurrent/causal_conv.hpp"

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<CausalConvSpec>;

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
  require_range("channels", spec.channels, 8, 1 << 20);
  require_multiple("channels", spec.channels, 8);
  require_range("width", spec.width, 2, device::conv_strip);
  const int threads = resolve(spec.tuning, 2);
  return {spec, threads};
}

Program Self::program(const Plan& plan) { return program_of(plan.spec, "recurrent/causal_conv.cuh"); }

Launch<device::CausalConvParams> Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const int tokens = TensorChecker::count("x", args.x, 0, max_tokens);
  const device::CausalConvParams params{
      check.aligned_rows("x", args.x, {tokens, spec.channels}),
      check.aligned_rows("weight", args.weight, {spec.width, spec.channels}),
      check.aligned_rows("y", args.y, {tokens, spec.channels}),
      bind_sequences(check, SequenceArgs::of(args), tokens, {spec.width - 1, spec.channels}),
      check.weight("bias", args.bias, spec.channels, spec.bias, "the spec's bias is false")};
  if (spec.bias) check.require_aligned("bias");
  if (tokens > 1 && args.y.data == args.x.data)
    fail("y: it must not be x, whose earlier tokens are still needed");
  const int sequences = params.batch.ragged.sequences;
  const int strips = tokens == 0 || sequences == 0 ? 0 : sequences + (tokens - 1) / device::conv_strip;
  const std::int64_t items = std::int64_t{spec.channels / 8} * strips;
  return {{.grid = ceil_div(items, plan.threads), .block = plan.threads, .dependent = true}, params};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(CausalConvSpec);
