#pragma once

#include <optional>

#include <kjit/ops/op.hpp>

namespace kjit {

/// H += XᵀX, on tensor cores. H is the upper triangle in f32, packed by rows: with n columns, row r starts at
/// r (2n - r + 1) / 2. The same calls give the same bits on every run. GramAccumulator owns an H.
struct KJIT_API GramSpec {
  struct Tuning {
    std::optional<int> stages{};  ///< Of 64 rows each, in shared memory: 2 to 6.
    std::optional<int>
        splits{};  ///< The most blocks that share a tile's rows: up to 8 on sm_90a, elsewhere 1.
  };

  struct Args {
    ConstTensorView x{};  ///< [..., columns]
    TensorView packed{};  ///< [columns (columns + 1) / 2] of f32, which is added to.
    /// `workspace_bytes` of u8, for f32 and for rows that are not aligned to 16 bytes. Without it, `execute`
    /// takes one from the pool.
    TensorView workspace{};
  };

  DType dtype = DType::bf16;  ///< Of x: bf16, f16 or f32.
  int columns = 0;            ///< 1 to 1,048,576.
  Tuning tuning{};
};

using Gram = Op<GramSpec>;

}  // namespace kjit
