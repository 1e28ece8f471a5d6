#pragma once

#include "jit/entry.hpp"
#include "jit/nvrtc.hpp"

namespace kjit::jit {

/// Gives an entry with its code, log, kernels and symbols.
///
/// Lines of `KJIT_PART` cut one of kjit's own sources into parts. Each is compiled with the text that is
/// ahead of them all, on a core of its own, into a cubin of its own. Only sm_90a's kernels are large enough
/// to gain.
Entry compile_in_parts(const Nvrtc& nvrtc, const Unit& unit);

}  // namespace kjit::jit
