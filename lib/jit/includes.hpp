#pragma once

#include <vector>

#include "jit/unit.hpp"

namespace kjit::jit {

/// `roots`, followed by every header that they include, directly or not.
///
/// NVRTC matches a header in memory by its exact spelling, so each #include is respelt with the header's one
/// name. Conditions are not evaluated: a header that is found counts, and one that is not is left for NVRTC
/// to report if it is needed.
std::vector<SourceFile> gather_includes(std::vector<SourceFile> roots, const Program& program);

}  // namespace kjit::jit
