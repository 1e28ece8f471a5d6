#pragma once

#include <optional>

#include <kjit/ops/op.hpp>

namespace kjit {

/// DeepSeek's attention in its absorbed form, for the last tokens of each sequence in a batch. All heads
/// share each key, which is a latent and then a rotated part, and whose latent is its value too. All else is
/// as for a causal PrefillAttentionSpec.
struct KJIT_API LatentAttentionSpec {
  struct Tuning {
    /// A batch's keys are cut into about so many shares for each multiprocessor: 1 to 4.
    std::optional<int> shares{};
  };

  /// Rows must start on 16 bytes.
  struct Args {
    ConstTensorView query{};  ///< [tokens, heads, latent_dim + rotary_dim], or with the last two axes merged.
    ConstTensorView cache{};  ///< [pages, page_size, latent_dim + rotary_dim]
    TensorView output{};      ///< [tokens, heads, latent_dim], likewise.
    /// [batch + 1] of i32 or i64. Each sequence's first token, and then the last one's end.
    ConstTensorView offsets{};
    ConstTensorView lengths{};     ///< Optional: [batch] of i32 or i64, the tokens' own keys included.
    ConstTensorView page_table{};  ///< [batch, pages a sequence] of i32 or i64.
    TensorView lse{};              ///< Optional: [tokens, heads] of f32, the log of each softmax's sum.
    TensorView workspace{};        ///< Without it, `execute` takes one from the pool.
  };

  DType dtype = DType::bf16;  ///< bf16 or f16.
  int heads = 0;
  int latent_dim = 512;  ///< A multiple of 128, up to 512.
  int rotary_dim = 64;   ///< A multiple of 8, up to 64.
  int page_size = 0;     ///< A power of two.
  double scale = 0;      ///< Of the scores. It follows from sizes that this form no longer has.
  /// A token gets the same bits whatever shares its batch, and however its sequence is cut into calls.
  bool batch_invariant = false;
  Tuning tuning{};
  int first_key = 0;  ///< As for DecodeAttentionSpec.
};

using LatentAttention = Op<LatentAttentionSpec>;

}  // namespace kjit
