// A reference cannot run a snippet, so it asks a plain kernel for the snippet's values.
#pragma once

#include <kjit/core/named_tensors.hpp>

#include "kernels_src/common/ragged.h"
#include "ops/problem.hpp"

namespace kjit::ops {

/// Tensors for snippets to index, whatever they mean: positive numbers of several sizes, and small integers
/// in runs. `longest` is the most values that one of the op's indices takes.
void add_snippet_inputs(Problem& problem, const TensorTypes& inputs, std::int64_t longest, bool short_runs);

/// The snippet's value for `each` arguments at a time, with what their slack may do to it. Those that are
/// `uncertain` are f32 values, and the others are exact.
std::vector<Expected> run_within_slack(const RunSnippet& run, std::string_view snippet,
                                       std::span<const Expected> arguments, int each,
                                       device::Range uncertain);

}  // namespace kjit::ops
