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

/// Draws a token from each row's softmax(logits / temperature), after any penalties and mask, and cut down by
/// top-k, top-p and min-p in turn. Ties at an edge are kept. The same seed, position and row give the same
/// token on every run.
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
    double min_p = 0;  ///< Keeps the tokens that are at least this share as likely as the likeliest.

    // Each is optional, is [rows], and takes the place of the value above.
    ConstTensorView temperatures{};  ///< f32
    ConstTensorView top_ks{};        ///< i32 or i64
    ConstTensorView top_ps{};        ///< f32
    ConstTensorView min_ps{};        ///< f32
    /// i32 or i64. A draw then depends on its seed and position, never on its row, whose number is not added.
    ConstTensorView seeds{};

    /// [rows, vocabulary] of i32, for the penalties: how often each token was generated, or -1 if it is in
    /// the prompt alone. They are [rows] of f32.
    ConstTensorView counts{};
    ConstTensorView repetition_penalties{};  ///< Divides a counted token's logit; multiplies if negative.
    ConstTensorView presence_penalties{};    ///< Is then taken from that of a generated token,
    ConstTensorView frequency_penalties{};   ///< and this for each time.
    /// [rows, vocabulary / 32, rounded up] of i32. Token t needs bit t % 32 of word t / 32.
    ConstTensorView mask{};

    // Optional outputs, under the softmax of the logits as they came.
    TensorView log_probs{};      ///< [rows] of f32, of the tokens drawn.
    TensorView top_tokens{};     ///< [rows, up to 32] of i32, likeliest first; -1 past the possible ones.
    TensorView top_log_probs{};  ///< Theirs, in f32.

    /// Optional: [rows] of i32 or i64. A row takes this token, to score it, unless that is out of range.
    ConstTensorView forced{};
  };

  DType dtype = DType::f32;
  int vocabulary = 0;
  Tuning tuning{};
};

using Argmax = Op<ArgmaxSpec>;
using Sampler = Op<SampleSpec>;

}  // namespace kjit
