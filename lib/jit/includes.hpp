#pragma once

#include <optional>
#include <vector>

#include "jit/unit.hpp"

namespace kjit::jit {

/// Adds every header of the program's that the unit's files include, directly or not.
///
/// NVRTC matches a header in memory by its exact spelling, so each #include is respelt with the header's one
/// name. Conditions are not evaluated: a header that is found counts, and one that is not is noted as
/// missing.
void gather_includes(Unit& unit, const Program& program);

using FindHeader = std::optional<std::string> (*)(std::string_view name, bool for_toolkit);

/// Then adds those that were missing, from `standard` or else from `folders`. NVRTC reports any that is
/// needed and still not there.
void gather_missing(Unit& unit, const std::vector<std::filesystem::path>& folders, FindHeader standard);

}  // namespace kjit::jit
