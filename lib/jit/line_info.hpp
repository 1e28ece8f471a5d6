#pragma once

#include "core/files.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

inline bool needs_escape(unsigned char letter) { return letter < ' ' || letter == '"' || letter == '\\'; }

/// In quotes, for a directive. Throws if it would need escaping, since NVRTC copies it into the PTX without.
std::string literal_path(const fs::path& path);

/// Writes the unit's files under `folder` and makes its line information point there, since a profiler can
/// show only source that is on disk. Call it after taking the key, which must hold no path.
void place_sources(Unit& unit, const fs::path& folder);

}  // namespace kjit::jit
