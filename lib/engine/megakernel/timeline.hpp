#pragma once

#include <span>
#include <string>

#include "kernels_src/megakernel/params.h"

namespace kjit::models {

/// A step's spans, [phases, blocks], with a track for each block. A phase's waits lie inside it.
std::string chrome_trace(std::span<const device::megakernel::Span> spans, int blocks);

}  // namespace kjit::models
