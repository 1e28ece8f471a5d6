// What the attention ops share on the host: their fields, and the binding of a cache.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "kernels_src/attention/cached_keys.h"
#include "ops/attention/scores.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

inline constexpr int max_keys = 1 << 30;
inline constexpr int max_attention_batch = 1 << 20;

void attention_fields(auto& spec, auto& visit) {
  visit("dtype", spec.dtype, "bf16 or f16");
  visit("query_heads", spec.query_heads, "a multiple of kv_heads");
  visit("kv_heads", spec.kv_heads, "1 to 4096");
  visit("head_dim", spec.head_dim, "a multiple of 8, up to 256; or 512");
  visit("page_size", spec.page_size, "a power of two, or 0 for a contiguous cache");
  visit("scale", spec.scale, "1 / sqrt(head_dim) by default");
  visit("window", spec.window, "attend to this many last keys; 0 for all");
  visit("soft_cap", spec.soft_cap, "a scaled score s becomes soft_cap * tanh(s / soft_cap); 0 for none");
  visit("cache_dtype", spec.cache_dtype, "dtype, or e4m3");
  visit("batch_invariant", spec.batch_invariant, "a sequence gets the same bits whatever shares its batch");
  visit("first_key", spec.first_key, "earlier keys are hidden from all but their own token");
  visit("sinks", spec.sinks, "each head has one more score, which only takes its share of the softmax");
  visit("inputs", spec.inputs, inputs_meaning);
  visit("score", spec.score, "C++ for a new score, from score, sequence, head, query and key");
  visit("mask", spec.mask, "C++ that is false for a hidden key, from sequence, head, query and key");
  visit("row_scales", spec.row_scales, "each key and value of an e4m3 cache has its own scale");
}

DType cached_dtype(const auto& spec) { return spec.cache_dtype.value_or(spec.dtype); }

int value_dim_of(const auto& spec) {
  if constexpr (requires { spec.value_dim; }) return spec.value_dim.value_or(spec.head_dim);
  return spec.head_dim;
}

/// Checks those fields, and fills in the scale.
template <class Spec>
void resolve_attention_fields(Spec& spec) {
  require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
  require_dtype("cache_dtype", cached_dtype(spec), {spec.dtype, DType::e4m3});
  require_row_scales(spec);
  require_groups("query_heads", spec.query_heads, "kv_heads", spec.kv_heads);
  if (spec.head_dim != 512) require_range("head_dim", spec.head_dim, 8, 256, "512 is served too");
  require_multiple("head_dim", spec.head_dim, 8);
  if (spec.page_size != 0) require_pow2("page_size", spec.page_size, 1, max_keys, "or 0 for no pages");
  spec.scale = spec.scale.value_or(1 / std::sqrt(spec.head_dim));
  require_not_negative("scale", *spec.scale);
  require_range("window", spec.window, 0, max_keys);
  require_range("first_key", spec.first_key, 0, max_keys);
  require_not_negative("soft_cap", spec.soft_cap);
  spec.score = jit::checked_snippet("score", spec.score);
  spec.mask = jit::checked_snippet("mask", spec.mask);
  require_names<Spec>("inputs", spec.inputs, {"score", "sequence", "head", "key"});
  require_used("inputs", spec.inputs, {spec.score, spec.mask});
}

/// As TMA needs.
inline void require_ascending(std::string_view name, const ConstTensorView& view) {
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] < 0)
      fail("{}: its strides must not be negative, got {}", name, view.strides[axis]);
  }
}

/// With `one_sequence`, a contiguous cache has no axis for the batch.
device::CachedKeys bind_cache(const auto& spec, const auto& args, TensorChecker check, int batch,
                              bool one_sequence = false) {
  const bool paged = spec.page_size > 0;
  const std::int64_t rows =
      paged ? spec.page_size : TensorChecker::extent("key_cache", args.key_cache, one_sequence ? 1 : 2);
  const std::int64_t pages = paged ? TensorChecker::extent("key_cache", args.key_cache, 0) : batch;
  const DType dtype = cached_dtype(spec);
  const auto bind = [&](std::string_view name, const ConstTensorView& view, int dim) {
    const auto cache =
        one_sequence ? device::Cache<const void>{check.require(name, view, {spec.kv_heads, rows, dim}, dtype),
                                                 0, view.strides[0], view.strides[1]}
                     : check.cache(name, view, {pages, spec.kv_heads, rows, dim}, dtype);
    check.require_aligned(name, dim * size_of(dtype) % 16 == 0 ? 16 : 8);
    return cache;
  };
  device::CachedKeys cached{bind("key_cache", args.key_cache, spec.head_dim),
                            bind("value_cache", args.value_cache, value_dim_of(spec))};

  std::int64_t pages_each = 1;
  if (paged) {
    pages_each = TensorChecker::extent("page_table", args.page_table, 1);
    cached.page_table = check.index_table("page_table", args.page_table, batch, pages_each);
    cached.page_table_stride = args.page_table.strides[0];
  } else {
    TensorChecker::forbid("page_table", args.page_table, "the spec's page_size is 0");
  }
  if (pages_each > max_keys / std::max<std::int64_t>(rows, 1) || pages > max_keys)
    fail("key_cache: it may have {0} pages, and a sequence {0} keys", max_keys);
  cached.batch = batch;
  cached.capacity = pages == 0 ? 0 : static_cast<int>(pages_each * rows);
  cached.last_page = static_cast<unsigned>(pages - 1);
  cached.lengths = check.indices("lengths", args.lengths, batch);
  cached.key_scale = check.scales("key_scale", args.key_scale, spec.kv_heads, dtype == DType::e4m3);
  cached.value_scale = check.scales("value_scale", args.value_scale, spec.kv_heads, dtype == DType::e4m3);
  cached.row_scales =
      check.row_scales(args.row_scales, {pages, spec.kv_heads, rows, 2}, spec.row_scales, one_sequence);
  cached.sinks = static_cast<const float*>(
      check.with_dtype(DType::f32)
          .weight("sinks", args.sinks, spec.query_heads, spec.sinks, "the spec's sinks is false"));
  return cached;
}

/// Without lengths, a call's positions go to the end of its cache.
device::SnippetInputs bind_inputs(const auto& plan, const auto& args, const device::CachedKeys& cached,
                                  std::int64_t tokens, int device) {
  const int positions = args.lengths ? 1 : cached.capacity;
  return plan.binder.bind(args.inputs, device,
                          {{"sequence", tokens > 0 ? cached.batch : 0},
                           {"head", plan.spec.query_heads},
                           {"query", positions},
                           {"key", positions}});
}

}  // namespace kjit::ops
