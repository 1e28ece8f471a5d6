#pragma once

#include <optional>

#include <kjit/ops/op.hpp>

namespace kjit {

/// Causal softmax(Q Kᵀ * scale) V for the last tokens of one sequence, whose keys and values are already in
/// the cache. Softmax weights are rounded to `dtype`, and sums are in f32. Query head h reads KV head h /
/// group.
struct KJIT_API PrefillAttentionSpec {
  struct Tuning {
    std::optional<int> tile_tokens{};  ///< For a block: 64, 128, or 0 to choose for each call.
  };

  /// Rows of `head_dim` must start on 16 bytes, and no input may have a negative stride.
  struct Args {
    ConstTensorView query{};      ///< [tokens, query_heads, head_dim], or with the last two axes merged.
    ConstTensorView key_cache{};  ///< [kv_heads, keys, head_dim], cut off after the last token's key.
    ConstTensorView value_cache{};
    TensorView output{};  ///< Shaped as the query.
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;               ///< A multiple of 8, up to 256.
  std::optional<double> scale{};  ///< 1 / sqrt(head_dim) by default.
  Tuning tuning{};
};

using PrefillAttention = Op<PrefillAttentionSpec>;

}  // namespace kjit
