#pragma once

#include <optional>

#include <kjit/ops/op.hpp>

namespace kjit {

/// Attention over all keys, from attention over shards of them: each part is weighted by exp(its lse).
/// A part whose lse is -infinity counts for nothing.
struct KJIT_API MergeAttentionSpec {
  struct Tuning {
    std::optional<int> warps{};  ///< In a block: 1 to 8.
  };

  /// Rows of `head_dim` must start on 16 bytes. No output may overlap an input.
  struct Args {
    ConstTensorView parts{};     ///< [parts, batch, heads, head_dim], as an all-gather leaves them.
    ConstTensorView part_lse{};  ///< [parts, batch, heads] of f32.
    TensorView output{};         ///< [batch, heads, head_dim]
    TensorView lse{};            ///< Optional: [batch, heads] of f32.
  };

  DType dtype = DType::bf16;
  int heads = 0;
  int head_dim = 0;  ///< A multiple of 8, up to 1,024.
  Tuning tuning{};
};

using MergeAttention = Op<MergeAttentionSpec>;

}  // namespace kjit
