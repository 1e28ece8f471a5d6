#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// y[t] = table[tokens[t]] * scale, or zeros for a token outside the vocabulary.
struct KJIT_API EmbeddingSpec {
  using Tuning = WarpTuning;

  /// Rows must start on 16 bytes.
  struct Args {
    ConstTensorView tokens{};  ///< [tokens] of i32 or i64.
    ConstTensorView table{};   ///< [vocabulary, hidden]
    TensorView y{};            ///< [tokens, hidden]
  };

  DType dtype = DType::bf16;
  int vocabulary = 0;
  int hidden = 0;  ///< A multiple of 8.
  Tuning tuning{};
  double scale = 1;  ///< It is first rounded to `dtype`, as transformers does.
};

using Embedding = Op<EmbeddingSpec>;

}  // namespace kjit
