// What a rowwise op learns from its body's text.
#pragma once

#include <kjit/ops/rowwise.hpp>

#include "kernels_src/rowwise/rowwise_params.h"
#include "ops/snippets.hpp"

namespace kjit::ops {

struct RowBody {
  explicit RowBody(const RowwiseSpec& spec);

  /// `Body::apply(tensors, wanted, row, column, the reductions' totals and then the operands)` gives the
  /// `wanted` one of the reductions' terms, y and the outputs.
  jit::SnippetFunction function(const RowwiseSpec& spec) const;

  TensorTypes operands;  // the inputs that it names bare
  TensorTypes tables;
  std::vector<device::Reduction> reductions;  // each needs only earlier ones
  std::string numbered;                       // the text, with each reduction given its number
};

inline constexpr auto reduction_names =
    std::to_array<std::string_view>({"row_sum", "row_mean", "row_max", "row_min"});

}  // namespace kjit::ops
