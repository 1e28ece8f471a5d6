#include "ops/prefill_attention.hpp"

#include <cmath>
#include <numbers>

#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit {
namespace ops {

using Self = Definition<PrefillAttentionSpec>;

Self::Plan Self::plan(Spec spec, Arch arch) {
  require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
  require_groups("query_heads", spec.query_heads, "kv_heads", spec.kv_heads);
  require_range("head_dim", spec.head_dim, 8, 256);
  require_multiple("head_dim", spec.head_dim, 8);
  spec.scale = spec.scale.value_or(1 / std::sqrt(spec.head_dim));
  require_positive("scale", *spec.scale);
  const int threads = resolve(spec.tuning, 4);
  for (const int tile_keys : {64, 32, 16}) {
    const int bytes = (*spec.tuning.warps * 16 + 2 * tile_keys) * (2 * round_up(spec.head_dim, 16) + 16);
    if (bytes <= shared_bytes_for_each(1, arch)) return {spec, threads, tile_keys, bytes};
  }
  fail("tuning.warps: {} do not fit the shared memory of {}", *spec.tuning.warps, to_string(arch));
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
      .set("warps", *spec.tuning.warps);
  return jit::embedded_program("kjit/ops/prefill_attention.cuh", std::move(config));
}

Launch<device::PrefillAttentionParams> Self::bind(const Plan& plan, const Spec::Args& args,
                                                  const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const int tokens = TensorChecker::count("query", args.query, 0, max_tokens);
  const int keys = TensorChecker::count("key_cache", args.key_cache, 1, 1 << 30);
  const auto cache = [&](std::string_view argument, const ConstTensorView& view) {
    return check.aligned_rows(argument, view, {spec.kv_heads, keys, spec.head_dim});
  };
  const device::PrefillAttentionParams params{
      check.aligned_heads("query", args.query, tokens, spec.query_heads, spec.head_dim),
      cache("key_cache", args.key_cache),
      cache("value_cache", args.value_cache),
      check.aligned_heads("output", args.output, tokens, spec.query_heads, spec.head_dim),
      tokens,
      keys};
  if (keys < tokens) fail("key_cache: it must hold the {} tokens' own keys, got {}", tokens, keys);
  return {{.grid = std::int64_t{spec.query_heads} * ceil_div(tokens, *spec.tuning.warps * 16),
           .block = plan.threads,
           .shared_bytes = static_cast<std::size_t>(plan.shared_bytes),
           .dependent = true},
          params};
}

}  // namespace ops

template class Op<PrefillAttentionSpec>;
template std::string to_json(const PrefillAttentionSpec&);

}  // namespace kjit
