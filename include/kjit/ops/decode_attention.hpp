#pragma once

#include <optional>

#include <kjit/core/named_tensors.hpp>
#include <kjit/ops/op.hpp>

namespace kjit {

/// softmax(q Kᵀ * scale) V for one query token a sequence, accumulated in f32 and rounded once. Query head h
/// reads KV head h / (query_heads / kv_heads). The same call gives the same bits on every run.
struct KJIT_API DecodeAttentionSpec {
  struct Tuning {
    std::optional<int> warps{};          ///< In a block: 1, 2, 4 or 8.
    std::optional<int> stages{};         ///< Tiles of 16 keys that each warp has in shared memory: 2 to 8.
    std::optional<int> blocks_per_sm{};  ///< 1 to 8.
    std::optional<int> cluster{};  ///< The most blocks that merge through shared memory: 1 before sm_90a.
  };

  /// Rows of `head_dim` must start on 16 bytes, or on 8 for FP8 rows whose size is no multiple of 16.
  struct Args {
    ConstTensorView query{};  ///< [batch, query_heads, head_dim]
    /// [batch, kv_heads, keys, head_dim], or [pages, kv_heads, page_size, head_dim]. For a cache that is
    /// stored with keys before heads, pass its `transpose(1, 2)`.
    ConstTensorView key_cache{};
    ConstTensorView value_cache{};
    TensorView output{};           ///< Shaped as the query. Zeros for a sequence with no keys.
    ConstTensorView lengths{};     ///< Optional: [batch] of i32 or i64. Nothing past a length is read.
    ConstTensorView page_table{};  ///< [batch, pages a sequence] of i32 or i64, for a paged cache.
    TensorView lse{};              ///< Optional: [batch, query_heads] of f32, the log of each softmax's sum.
    TensorView workspace{};       ///< `workspace_bytes` of u8. Without it, `execute` takes one from the pool.
    ConstTensorView key_scale{};  ///< Optional for FP8: f32, one or [kv_heads]. Multiplies what is stored.
    ConstTensorView value_scale{};  ///< Likewise.
    ConstTensorView sinks{};        ///< [query_heads] of f32, if the spec has `sinks`.
    NamedInputs inputs{};
    /// If the spec has them: bf16, shaped as a cache of 2 dims. They multiply a row's key and its value.
    ConstTensorView row_scales{};
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;               ///< A multiple of 8, up to 256; or 512.
  int page_size = 0;              ///< A power of two, or 0 for a contiguous cache.
  std::optional<double> scale{};  ///< 1 / sqrt(head_dim) by default.
  int window = 0;                 ///< Attends to this many last keys; 0 for all.
  double soft_cap = 0;            ///< A scaled score s becomes soft_cap * tanh(s / soft_cap); 0 for none.
  std::optional<DType> cache_dtype{};  ///< `dtype`, or e4m3.
  bool batch_invariant = false;        ///< A sequence gets the same bits whatever shares its batch.
  Tuning tuning{};
  int first_key = 0;  ///< Earlier keys are hidden from all but their own token.

  bool sinks =
      false;  ///< Each head has one more score, of no key, which only takes its share of the softmax.

  // The snippets see `inputs`, and the ints `sequence`, `head`, `query` and `key`. The last two are
  // positions.
  TensorTypes inputs{};
  std::string score{};  ///< Gives what takes the place of `score`, which is scaled and capped.
  std::string mask{};   ///< Gives false to hide a key, on top of those that the other fields hide.

  bool row_scales = false;  ///< Each key and value of an FP8 cache has its own scale. It needs bf16.
};

using DecodeAttention = Op<DecodeAttentionSpec>;

}  // namespace kjit
