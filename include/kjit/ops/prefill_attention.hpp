#pragma once

#include <optional>

#include <kjit/core/named_tensors.hpp>
#include <kjit/ops/op.hpp>

namespace kjit {

/// softmax(Q Kᵀ * scale) V for the last tokens of one sequence or of each in a batch, whose keys and values
/// are already in the cache. Softmax weights are rounded to `dtype`, and sums are in f32. Query head h reads
/// KV head h / group. The same call gives the same bits on every run.
struct KJIT_API PrefillAttentionSpec {
  struct Tuning {
    /// A block's rows, each a head of a token: 64, 128, or 0 to choose for each call.
    std::optional<int> tile_tokens{};
  };

  /// Rows must start as for DecodeAttentionSpec, and no input may have a negative stride.
  struct Args {
    ConstTensorView query{};  ///< [tokens, query_heads, head_dim], or with the last two axes merged.
    /// With `offsets`, as for DecodeAttentionSpec. Without, one sequence's [kv_heads, keys, head_dim], cut
    /// off after the last token's key.
    ConstTensorView key_cache{};
    ConstTensorView value_cache{};
    TensorView output{};  ///< Shaped as the query. A token of no sequence is not written.
    /// For a batch: [batch + 1] of i32 or i64. Each sequence's first token, and then the last one's end.
    ConstTensorView offsets{};
    /// Optional for a batch: [batch] of i32 or i64, the tokens' own keys included.
    ConstTensorView lengths{};
    ConstTensorView page_table{};  ///< [batch, pages a sequence] of i32 or i64, for a paged cache.
    TensorView lse{};              ///< Optional: [tokens, query_heads] of f32, the log of each softmax's sum.
    TensorView workspace{};        ///< For a batch or a mask. Without it, it comes from the pool.
    ConstTensorView key_scale{};   ///< As for DecodeAttentionSpec.
    ConstTensorView value_scale{};
    ConstTensorView sinks{};
    NamedInputs inputs{};
    ConstTensorView row_scales{};  ///< A row times its scale is rounded to bf16.
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;               ///< A multiple of 8, up to 256; or 512.
  std::optional<double> scale{};  ///< 1 / sqrt(head_dim) by default.
  Tuning tuning{};

  int page_size = 0;    ///< A power of two, or 0 for a contiguous cache.
  int window = 0;       ///< A token attends to the keys that are fewer than so many places away; 0 for all.
  double soft_cap = 0;  ///< A scaled score s becomes soft_cap * tanh(s / soft_cap); 0 for none.
  std::optional<DType> cache_dtype{};  ///< `dtype`, or e4m3.
  /// A token gets the same bits whatever shares its batch, and however its sequence is cut into calls.
  bool batch_invariant = false;
  bool causal = true;              ///< If not, a token also attends to later keys.
  std::optional<int> value_dim{};  ///< Of the values and the output, if it is less than `head_dim`.

  // As for DecodeAttentionSpec.
  int first_key = 0;
  bool sinks = false;
  TensorTypes inputs{};
  std::string score{};
  std::string mask{};
  bool row_scales = false;
};

using PrefillAttention = Op<PrefillAttentionSpec>;

}  // namespace kjit
