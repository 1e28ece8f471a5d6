// Gathers every file that a compile may read, with no compiler at hand: a key is needed before there is one.
//
// Conditions are not evaluated, so this may gather too much. NVRTC sees nothing else, and its own
// preprocessor chooses among them.
#pragma once

#include <optional>

#include "jit/unit.hpp"

namespace kjit::jit {

/// Where a snapshot has the standard headers.
inline constexpr std::string_view standard_folder = "kjit/std";

using FindHeader = std::optional<std::string> (*)(std::string_view name, bool for_toolkit);

/// Adds what the unit's files include, directly or not, from its `headers`, kjit's own and its `folders`.
/// `standard` is asked after the folders of the program's own, and before the toolkit's.
void gather_includes(Unit& unit, FindHeader standard = nullptr);

}  // namespace kjit::jit
