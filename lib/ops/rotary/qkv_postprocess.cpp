#include "ops/rotary/qkv_postprocess.hpp"

#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<QkvPostprocessSpec>;
using Params = device::QkvPostprocessParams;

/// Sets the token count and where each part comes from.
void bind_packed(const Self::Spec& spec, const Self::Spec::Args& args, TensorChecker& check, Params& params) {
  TensorChecker::forbid("query_in", args.query_in, "so was packed");
  TensorChecker::forbid("key_in", args.key_in, "so was packed");
  TensorChecker::forbid("value_in", args.value_in, "so was packed");
  params.tokens = TensorChecker::extent("packed", args.packed, 0);
  const PackedRow row{spec};
  const auto* data =
      static_cast<const std::byte*>(check.require("packed", args.packed, {params.tokens, row.width}));
  const auto part = [&](std::int64_t start, int dim) {
    check.note_offset(dim);
    return device::InputRows{params.tokens > 0 ? data + start * size_of(spec.dtype) : data,
                             args.packed.strides[0], dim};
  };
  params.query.from = part(0, spec.head_dim);
  params.key.from = part(row.key, spec.head_dim);
  params.value.from = part(row.value, *spec.value_head_dim);
}

void bind_separate(const Self::Spec& spec, const Self::Spec::Args& args, TensorChecker& check,
                   Params& params) {
  if (!args.query_in) fail("packed is missing: give it, or query_in, key_in and value_in");
  params.tokens = TensorChecker::extent("query_in", args.query_in, 0);
  params.query.from = check.heads("query_in", args.query_in, params.tokens, spec.query_heads, spec.head_dim);
  params.key.from = check.heads("key_in", args.key_in, params.tokens, spec.kv_heads, spec.head_dim);
  params.value.from =
      check.heads("value_in", args.value_in, params.tokens, spec.kv_heads, *spec.value_head_dim);
}

void bind_caches(const Self::Spec& spec, const Self::Spec::Args& args, int ordinal, Params& params) {
  TensorChecker::forbid("key", args.key, "the spec's write_cache is true");
  TensorChecker::forbid("value", args.value, "the spec's write_cache is true");
  TensorChecker check{ordinal, spec.cache_dtype.value_or(spec.dtype)};
  const bool fp8 = spec.cache_dtype == DType::e4m3;
  const std::int64_t pages = TensorChecker::extent("key_cache", args.key_cache, 0);
  params.rows_per_page = TensorChecker::extent("key_cache", args.key_cache, 2);
  const auto cache = [&](std::string_view name, const TensorView& view, int dim) {
    const auto checked = check.cache(name, view, {pages, spec.kv_heads, params.rows_per_page, dim},
                                     spec.cache_dtype.value_or(spec.dtype));
    if (fp8) check.require_aligned(name, 8);
    return checked;
  };
  params.key.cache = cache("key_cache", args.key_cache, spec.head_dim);
  params.value.cache = cache("value_cache", args.value_cache, *spec.value_head_dim);
  params.key.scale = check.scales("key_scale", args.key_scale, spec.kv_heads, fp8);
  params.value.scale = check.scales("value_scale", args.value_scale, spec.kv_heads, fp8);
  if (spec.row_scales && (args.key_scale || args.value_scale))
    fail("key_scale and value_scale have no use where the spec's row_scales is true");
  params.value.row_scales = params.key.row_scales =
      check.row_scales(args.row_scales, {pages, spec.kv_heads, params.rows_per_page, 2}, spec.row_scales);
  if (args.row_scales.data != nullptr)
    params.value.row_scales.data = static_cast<bf16*>(args.row_scales.data) + 1;
  TensorChecker::extent("slots", args.slots, 0);
  params.slots = check.indices("slots", args.slots, params.tokens);
  params.slot_count = Dims{pages, params.rows_per_page}.elements();
  params.aligned = check.aligned();
}

void bind_plain_outputs(const Self::Spec& spec, const Self::Spec::Args& args, TensorChecker& check,
                        Params& params) {
  constexpr std::string_view why = "the spec's write_cache is false";
  TensorChecker::forbid("key_cache", args.key_cache, why);
  TensorChecker::forbid("value_cache", args.value_cache, why);
  TensorChecker::forbid("slots", args.slots, why);
  TensorChecker::forbid("key_scale", args.key_scale, why);
  TensorChecker::forbid("value_scale", args.value_scale, why);
  TensorChecker::forbid("row_scales", args.row_scales, why);
  params.key.to = check.heads("key", args.key, params.tokens, spec.kv_heads, spec.head_dim);
  params.value.to = check.heads("value", args.value, params.tokens, spec.kv_heads, *spec.value_head_dim);
}

void check_cache_fields(Self::Spec& spec) {
  if (spec.cache_dtype == spec.dtype) spec.cache_dtype.reset();
  require_row_scales(spec);
  if (!spec.cache_dtype) return;
  if (!spec.write_cache) fail("cache_dtype needs write_cache");
  require_dtype("cache_dtype", *spec.cache_dtype, {spec.dtype, DType::e4m3});
  require_multiple("with an e4m3 cache, head_dim", spec.head_dim, 8);
  require_multiple("with an e4m3 cache, value_head_dim", *spec.value_head_dim, 8);
}

}  // namespace

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype);
  require_range("query_heads", spec.query_heads, 1, max_heads);
  require_range("kv_heads", spec.kv_heads, 1, max_heads);
  require_range("head_dim", spec.head_dim, 1, max_head_dim);
  spec.value_head_dim = spec.value_head_dim.value_or(spec.head_dim);
  require_range("value_head_dim", *spec.value_head_dim, 1, max_head_dim);
  require_not_negative("epsilon", spec.epsilon);
  Rotary::resolve(spec, 0);
  require_not_negative("query_growth", spec.query_growth);
  require_range("growth_period", spec.growth_period, 1, INT32_MAX);
  if (spec.query_growth != 0 && spec.rotary_dim != spec.head_dim)
    fail("query_growth: it needs a rotary_dim of head_dim");
  check_cache_fields(spec);
  resolve_head_tuning(spec.tuning, {spec.dtype, std::max(spec.head_dim, *spec.value_head_dim)},
                      spec.kv_heads);

  const HeadShape head{spec.dtype, spec.head_dim};
  const HeadShape value_head{spec.dtype, *spec.value_head_dim};
  const int depth = *spec.tuning.heads_per_thread;
  return {spec, head.tiles(spec.query_heads, depth) + head.tiles(spec.kv_heads, depth) +
                    value_head.tiles(spec.kv_heads, depth)};
}

Program Self::program(const Plan& plan) {
  const Spec& spec = plan.spec;
  Config config;
  config.set("Element", spec.dtype)
      .set("query_heads", spec.query_heads)
      .set("kv_heads", spec.kv_heads)
      .set("value_head_dim", *spec.value_head_dim)
      .set("epsilon", static_cast<float>(spec.epsilon))
      .set("normalize_query", spec.normalize_query)
      .set("normalize_key", spec.normalize_key)
      .set("normalize_value", spec.normalize_value)
      .set("one_plus", spec.weight == NormWeight::one_plus)
      .set("write_cache", spec.write_cache)
      .set("Cached", spec.cache_dtype.value_or(spec.dtype))
      .set("row_scales", spec.row_scales)
      .set("query_growth", static_cast<float>(spec.query_growth))
      .set("growth_period", spec.growth_period)
      .set("heads_per_thread", *spec.tuning.heads_per_thread)
      .set("warps", *spec.tuning.warps);
  Rotary{spec}.configure(config);
  return jit::embedded_program("kjit/rotary/qkv_postprocess.cuh", std::move(config));
}

Launch<Params> Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  Params params{.aligned = true};
  (args.packed ? bind_packed : bind_separate)(spec, args, check, params);
  params.query.to = check.heads("query", args.query, params.tokens, spec.query_heads, spec.head_dim);
  if (spec.write_cache) {
    bind_caches(spec, args, device.ordinal, params);
  } else {
    bind_plain_outputs(spec, args, check, params);
  }

  const bool weighted = spec.weight != NormWeight::none;
  params.query.weight =
      check.weight("query_weight", args.query_weight, spec.head_dim, weighted && spec.normalize_query,
                   "the spec does not normalise queries with a weight");
  params.key.weight =
      check.weight("key_weight", args.key_weight, spec.head_dim, weighted && spec.normalize_key,
                   "the spec does not normalise keys with a weight");
  params.positions = {check.indices("positions", args.positions, params.tokens), args.start_position};
  params.aligned = params.aligned && check.aligned();
  return {head_launch(spec.tuning, params.tokens, plan.tiles_per_token), params};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(QkvPostprocessSpec);
