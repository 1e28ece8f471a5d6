#pragma once

#include <kjit/ops/qkv_postprocess.hpp>
#include <kjit/runtime/device.hpp>

#include "kernels_src/rotary/qkv_postprocess_params.h"
#include "ops/rotary/head_tiling.hpp"
#include "ops/rotary/rotary.hpp"

namespace kjit::ops {

template <>
struct Definition<QkvPostprocessSpec> {
  using Spec = QkvPostprocessSpec;

  static constexpr std::string_view name = "qkv_postprocess";
  static constexpr std::string_view summary = "splits Q, K and V, normalises each head, and turns Q and K";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16, f16 or f32");
    visit("query_heads", spec.query_heads, "1 to 65536");
    visit("kv_heads", spec.kv_heads, "1 to 65536");
    visit("head_dim", spec.head_dim, "of queries and keys, 1 to 1024");
    visit("value_head_dim", spec.value_head_dim, "head_dim by default");
    rotary_fields(spec, visit);
    visit("epsilon", spec.epsilon, "added to a head's mean square");
    visit("normalize_query", spec.normalize_query, "with query_weight");
    visit("normalize_key", spec.normalize_key, "with key_weight");
    visit("normalize_value", spec.normalize_value, "with no weight");
    visit("weight", spec.weight, "for queries and keys: plain (w), one_plus (1 + w) or none");
    visit("write_cache", spec.write_cache, "write keys and values to the slots of key_cache and value_cache");
    visit("cache_dtype", spec.cache_dtype, "dtype, or e4m3");
    visit("row_scales", spec.row_scales, "each key and value of an e4m3 cache has its own scale");
    visit("query_growth", spec.query_growth,
          "queries are times 1 + this * ln(1 + floor(position / growth_period))");
    visit("growth_period", spec.growth_period, "in positions");
  }

  static void tuning_fields(auto& tuning, auto& visit) { head_tuning_fields(tuning, visit); }

  KJIT_ARGUMENTS(packed, query_weight, key_weight, query, key, value, positions, start_position, query_in,
                 key_in, value_in, key_cache, value_cache, slots, key_scale, value_scale, row_scales);

  struct Plan {
    Spec spec;
    int tiles_per_token;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::QkvPostprocessParams> bind(const Plan& plan, const Spec::Args& args,
                                                   const Device& device);
  static std::vector<Spec::Tuning> candidates() { return head_tuning_candidates(); }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 67}}; }
  static std::vector<Sizes> bench_sizes() { return {{{"tokens", 1}}, {{"tokens", 64}}, {{"tokens", 8192}}}; }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

/// Where the parts of one token's packed row start, in elements.
struct PackedRow {
  explicit PackedRow(const QkvPostprocessSpec& spec)
      : key{std::int64_t{spec.query_heads} * spec.head_dim},
        value{key + std::int64_t{spec.kv_heads} * spec.head_dim},
        width{value + std::int64_t{spec.kv_heads} * *spec.value_head_dim} {}

  std::int64_t key;
  std::int64_t value;
  std::int64_t width;
};

}  // namespace kjit::ops
