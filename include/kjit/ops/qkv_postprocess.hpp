#pragma once

#include <kjit/ops/rms_norm.hpp>
#include <kjit/ops/rope.hpp>

namespace kjit {

/// Splits a projection into queries, keys and values, normalises each head and turns queries and keys, in one
/// launch. The result is bit for bit that of `rms_norm` and then `rope`, whose fields these are.
struct KJIT_API QkvPostprocessSpec {
  using Tuning = HeadTuning;

  /// A tensor of heads is [tokens, heads, dim], or has the last two axes merged.
  struct Args {
    ConstTensorView packed{};        ///< [tokens, Q | K | V], unless the three inputs below are given.
    ConstTensorView query_weight{};  ///< [head_dim], if queries are normalised with a weight.
    ConstTensorView key_weight{};    ///< Likewise.
    TensorView query{};
    TensorView key{};
    TensorView value{};
    ConstTensorView positions{};
    std::int64_t start_position = 0;
    ConstTensorView query_in{};
    ConstTensorView key_in{};
    ConstTensorView value_in{};

    // With `write_cache`, in place of `key` and `value`. Caches and scales are those of `decode_attention`.
    TensorView key_cache{};  ///< [sequences or pages, kv_heads, rows, head_dim]
    TensorView value_cache{};
    /// [tokens] of i32 or i64: sequence or page * rows + row. A token whose slot is outside the cache, such
    /// as -1, is not stored.
    ConstTensorView slots{};
    ConstTensorView key_scale{};  ///< An FP8 cache gets the rounded result divided by this, saturated at 448.
    ConstTensorView value_scale{};
    TensorView row_scales{};  ///< In place of those two: each row's largest magnitude, over 256.
  };

  DType dtype = DType::bf16;
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  std::optional<int> value_head_dim{};  ///< head_dim by default.
  std::optional<int> rotary_dim{};      ///< 0 turns nothing.
  std::optional<int> pairing_dim{};
  double theta = 10000;
  double epsilon = 1e-6;
  bool normalize_query = true;
  bool normalize_key = true;
  bool normalize_value = true;
  NormWeight weight = NormWeight::plain;  ///< For queries and keys. Values have none.
  bool interleaved = false;
  std::vector<double> frequencies{};
  double scale = 1;
  Tuning tuning{};
  bool write_cache = false;
  std::optional<DType> cache_dtype{};  ///< `dtype`, or e4m3 if both head dims are multiples of 8.
  bool row_scales = false;  ///< Each key and value of an FP8 cache has its own scale. It needs bf16.

  /// Queries are multiplied by 1 + this * ln(1 + floor(position / growth_period)). All of a head must turn.
  double query_growth = 0;
  int growth_period = 1;
};

using QkvPostprocess = Op<QkvPostprocessSpec>;

}  // namespace kjit
