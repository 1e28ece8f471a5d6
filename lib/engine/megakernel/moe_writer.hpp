#pragma once

#include "engine/megakernel/projection_writer.hpp"

namespace kjit::models {

/// Three phases: the router, and the experts' two layers. A shared expert's weights are known in advance, so
/// its layers each come a phase earlier, while the choice is awaited.
void write_moe(ListWriter& list, ProjectionWriter& projections, const Moe& step);

}  // namespace kjit::models
