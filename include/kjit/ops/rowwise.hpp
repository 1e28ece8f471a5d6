#pragma once

#include <optional>

#include <kjit/core/named_tensors.hpp>
#include <kjit/ops/op.hpp>

namespace kjit {

/// y = `body`, for each element of rows of `width`, in f32 and rounded once.
///
/// The body sees the ints `row`, `column` and `width`, and its `inputs`. One that it names bare is that
/// tensor's element here; one that it always indexes is a table, as for other snippets. `row_sum(x)`,
/// `row_mean(x)`, `row_max(x)` and `row_min(x)` go along the row.
struct KJIT_API RowwiseSpec {
  struct Tuning {
    std::optional<int> threads_per_row{};  ///< A power of two, up to 1,024.
  };

  /// If `width` is a multiple of 8, rows must start on 16 bytes.
  struct Args {
    TensorView y{};        ///< [..., width]
    NamedInputs inputs{};  ///< A bare one is shaped as y, or is one [width] for all rows.
    NamedOutputs
        outputs{};  ///< Each is shaped as y, or lacks its last axis and takes each row's first value.
  };

  DType dtype = DType::bf16;  ///< Of y. It, the bare inputs and the outputs are bf16, f16 or f32.
  int width = 0;              ///< Up to 2^24.
  TensorTypes inputs{};
  TensorTypes outputs{};  ///< Further results, which the body assigns to.
  std::string body{};
  Tuning tuning{};
};

using Rowwise = Op<RowwiseSpec>;

}  // namespace kjit
