#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <kjit/ops/op.hpp>

namespace kjit {

/// How `rope` and `qkv_postprocess` share heads among threads.
struct HeadTuning {
  std::optional<int> heads_per_thread{};  ///< 1 to 8, and fewer for heads of more than 512 bytes.
  std::optional<int> warps{};             ///< In a block: 1 to 8.
};

/// Rotary embedding. With R = rotary_dim <= P = pairing_dim <= head_dim, both even: for j < R/2, element j
/// turns with element j + P/2 by the angle position * theta^(-2j/P). Other elements pass through.
struct KJIT_API RopeSpec {
  using Tuning = HeadTuning;

  struct Args {
    ConstTensorView x{};              ///< [tokens, heads, head_dim], or with the last two axes merged.
    TensorView y{};                   ///< Likewise.
    ConstTensorView positions{};      ///< Optional: [tokens] of i32 or i64. Without it, token t is at t.
    std::int64_t start_position = 0;  ///< Added to every position.
  };

  DType dtype = DType::bf16;
  int heads = 0;
  int head_dim = 0;                  ///< 2 to 1,024.
  std::optional<int> rotary_dim{};   ///< head_dim by default.
  std::optional<int> pairing_dim{};  ///< rotary_dim by default.
  double theta = 10000;
  bool interleaved = false;           ///< Pair j is elements 2j and 2j + 1.
  std::vector<double> frequencies{};  ///< R/2 angles per position, in radians, in place of theta's.
  double scale = 1;                   ///< Multiplies the elements that turn.
  Tuning tuning{};
};

using Rope = Op<RopeSpec>;

}  // namespace kjit
