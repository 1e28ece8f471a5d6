#pragma once

#include "core/files.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

/// Writes the unit's files under `folder` and makes its line information point there, since a profiler can
/// show only source that is on disk. Call it after taking the key, which must hold no path.
void place_sources(Unit& unit, const fs::path& folder);

}  // namespace kjit::jit
