#pragma once

#include <kjit/ops/op.hpp>
#include <kjit/ops/warp_tuning.hpp>

namespace kjit {

/// The token of each row's highest logit. The first wins a tie, and NaN loses to all. A row with nothing
/// but NaN and minus infinity gives -1.
struct KJIT_API ArgmaxSpec {
  using Tuning = WarpTuning;

  struct Args {
    ConstTensorView logits{};  ///< [rows, vocabulary]
    TensorView tokens{};       ///< [rows] of i32.
    TensorView workspace{};    ///< `workspace_bytes` of u8. Without it, `execute` takes one from the pool.
  };

  DType dtype = DType::f32;
  int vocabulary = 0;
  Tuning tuning{};
};

/// Draws a token from each row's softmax(logits / temperature), cut down by top-k and then by top-p. Ties at
/// either edge are kept. The same seed, position and row give the same token on every run.
struct KJIT_API SampleSpec {
  using Tuning = WarpTuning;

  struct Args {
    ConstTensorView logits{};  ///< As for ArgmaxSpec.
    TensorView tokens{};
    double temperature = 1;  ///< Below 1e-6, the argmax.
    std::int64_t top_k = 0;  ///< 0 or -1 keeps all.
    double top_p = 1;        ///< Keeps the fewest tokens whose probabilities reach this.
    std::int64_t seed = 0;
    ConstTensorView positions{};  ///< Optional: [rows] of i32 or i64, so that a graph draws anew each time.
    std::int64_t start_position = 0;  ///< Added to them, or to the row's number.
    TensorView workspace{};
  };

  DType dtype = DType::f32;
  int vocabulary = 0;
  Tuning tuning{};
};

using Argmax = Op<ArgmaxSpec>;
using Sampler = Op<SampleSpec>;

}  // namespace kjit
