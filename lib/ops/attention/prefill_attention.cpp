#include "ops/attention/prefill_attention.hpp"

#include <cmath>
#include <numbers>

#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "ops/matrix/product.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<PrefillAttentionSpec>;

/// A matrix for each head. The copy engine checks even the stride of an axis that it never steps along.
device::Matrix stack_of(std::string_view name, const void* data, FlatRows heads, FlatRows rows, int columns,
                        int panel_rows) {
  const auto stride_of = [&](FlatRows axis) {
    if (axis.count > 1 && axis.stride < 0)
      fail("{}: its strides must not be negative, got {}", name, axis.stride);
    return axis.count > 1 ? axis.stride : columns;
  };
  return {.data = data,
          .stride = stride_of(rows),
          .rows = static_cast<int>(rows.count),
          .columns = columns,
          .panel_rows = panel_rows,
          .layers = static_cast<int>(heads.count),
          .layer_stride = stride_of(heads)};
}

}  // namespace

int Self::Plan::shared_bytes(int groups) const {
  const int row_bytes = 2 * round_up<int>(spec.head_dim, device::panel_columns);
  return device::prefill_barrier_bytes + (groups * device::group_rows + stages * tile_keys) * row_bytes;
}

Self::Plan Self::plan(Spec spec, Arch arch) {
  require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
  require_groups("query_heads", spec.query_heads, "kv_heads", spec.kv_heads);
  require_range("head_dim", spec.head_dim, 8, 256);
  require_multiple("head_dim", spec.head_dim, 8);
  spec.scale = spec.scale.value_or(1 / std::sqrt(spec.head_dim));
  require_positive("scale", *spec.scale);
  const bool hopper = arch == Arch::sm_90a;
  const bool small = spec.head_dim <= 128;
  const int most_groups = hopper || small ? 2 : 1;  // only Hopper's loaders can lend their registers
  spec.tuning.tile_tokens = spec.tuning.tile_tokens.value_or(0);
  require_range("tuning.tile_tokens", *spec.tuning.tile_tokens, 0, most_groups * device::group_rows);
  require_multiple("tuning.tile_tokens", *spec.tuning.tile_tokens, device::group_rows);
  Plan plan{spec, arch, most_groups, (hopper ? 64 : 32) * (small ? 2 : 1), 4};
  while (plan.shared_bytes(most_groups) > shared_bytes_for_each(1, arch)) --plan.stages;
  return plan;
}

Program Self::program(const Plan& plan) {
  const Spec& spec = plan.spec;
  Config config;
  config.set("Element", spec.dtype)
      .set("query_heads", spec.query_heads)
      .set("kv_heads", spec.kv_heads)
      .set("head_dim", spec.head_dim)
      .set("log2_scale", static_cast<float>(*spec.scale * std::numbers::log2e))
      .set("tile_keys", plan.tile_keys)
      .set("stages", plan.stages)
      .set("most_groups", plan.most_groups);
  return jit::embedded_program("kjit/attention/prefill_attention.cuh", std::move(config));
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const int tokens = TensorChecker::count("query", args.query, 0, max_tokens);
  const int keys = TensorChecker::count("key_cache", args.key_cache, 1, 1 << 30);
  const auto jobs_for = [&](int groups) {
    return std::int64_t{spec.query_heads} * ceil_div(tokens, groups * device::group_rows);
  };
  const int groups = *spec.tuning.tile_tokens != 0          ? *spec.tuning.tile_tokens / device::group_rows
                     : jobs_for(1) > device.multiprocessors ? plan.most_groups
                                                            : 1;
  if (jobs_for(1) > 1 << 30)
    fail("query: {} tokens of {} heads are too many for one call", tokens, spec.query_heads);

  const auto cache = [&](std::string_view argument, const ConstTensorView& view) {
    const auto rows = check.aligned_rows(argument, view, {spec.kv_heads, keys, spec.head_dim});
    return stack_of(argument, rows.data, {spec.kv_heads, rows.outer_stride}, {keys, rows.inner_stride},
                    spec.head_dim, plan.tile_keys);
  };
  const auto query = check.aligned_heads("query", args.query, tokens, spec.query_heads, spec.head_dim);
  const device::PrefillAttentionParams params{
      stack_of("query", query.data, {spec.query_heads, query.inner_stride}, {tokens, query.outer_stride},
               spec.head_dim, groups * device::group_rows),
      cache("key_cache", args.key_cache), cache("value_cache", args.value_cache),
      check.aligned_heads("output", args.output, tokens, spec.query_heads, spec.head_dim),
      static_cast<int>(jobs_for(groups))};
  if (keys < tokens) fail("key_cache: it must hold the {} tokens' own keys, got {}", tokens, keys);
  return {{.grid = std::min(params.jobs, device.multiprocessors),
           .block = block_threads(groups, plan.arch),
           .shared_bytes = static_cast<std::size_t>(plan.shared_bytes(groups)),
           .dependent = true},
          params};
}

void Self::Call::enqueue(Queue& queue) {
  if (params.jobs == 0) return;
  for (device::Matrix* matrix : {&params.query, &params.keys, &params.values}) queue.map(*matrix);
  queue.launch(params.query.panel_rows / device::group_rows - 1, config, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(PrefillAttentionSpec);
