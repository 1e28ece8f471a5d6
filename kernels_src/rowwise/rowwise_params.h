#pragma once

#include "../common/snippet_inputs.h"
#include "../common/views.h"

namespace kjit::device {

enum : int { max_reductions = 8, max_row_results = 8 };

enum class Reduction { sum, mean, max, min };

/// The elements that a thread takes at a time.
constexpr int piece_size(int width) { return width % 8 == 0 ? 8 : 1; }

struct RowwiseParams {
  long long rows;
  InputRows operands[max_snippet_inputs];
  OutputRows results[max_row_results];  // y first. With an inner stride of 0, a row has one value
  SnippetInputs tables;
};

}  // namespace kjit::device
