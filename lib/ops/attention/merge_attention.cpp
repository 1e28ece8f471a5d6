#include "ops/attention/merge_attention.hpp"

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<MergeAttentionSpec>;

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype);
  require_range("heads", spec.heads, 1, max_heads);
  require_range("head_dim", spec.head_dim, 8, 1024);
  require_multiple("head_dim", spec.head_dim, 8);
  spec.tuning.warps = spec.tuning.warps.value_or(4);
  require_range("tuning.warps", *spec.tuning.warps, 1, 8);
  return {spec};
}

Program Self::program(const Plan& plan) { return program_of(plan.spec, "attention/merge_attention.cuh"); }

Launch<device::MergeAttentionParams> Self::bind(const Plan& plan, const Spec::Args& args,
                                                const Device& device) {
  constexpr std::int64_t max_extent = 1 << 24;
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const std::int64_t count = TensorChecker::extent("parts", args.parts, 0);
  const std::int64_t batch = TensorChecker::extent("parts", args.parts, 1);
  if (count > max_extent || batch > max_extent)
    fail("parts: its first two axes may be {} long, got {}", max_extent, to_string(args.parts.shape));

  device::MergeAttentionParams params{.batch = batch, .count = static_cast<int>(count)};
  params.parts = check.cache("parts", args.parts, {count, batch, spec.heads, spec.head_dim}, spec.dtype);
  check.require_aligned("parts");
  params.output = check.heads("output", args.output, batch, spec.heads, spec.head_dim);
  check.require_aligned("output");
  params.part_lse = check.cache("part_lse", args.part_lse, {count, batch, spec.heads}, DType::f32);
  params.lse = check.per_head("lse", args.lse, batch, spec.heads);
  const int threads = *spec.tuning.warps * warp_size;
  return {{.grid = ceil_div(batch * spec.heads * spec.head_dim / 4, threads),
           .block = threads,
           .dependent = true},
          params};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(MergeAttentionSpec);
