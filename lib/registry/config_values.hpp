// A Config's values, from outside C++.
#pragma once

#include <kjit/jit/config.hpp>

#include "core/json.hpp"

namespace kjit::registry {

/// A bool; an integer, as int if it fits; any other number, as float; a list of one of those; or a dtype's
/// name.
void set_value(Config& config, std::string_view name, const Json& value);

/// The same, typed as NAME=VALUE.
void set_typed(Config& config, std::string_view assignment);

}  // namespace kjit::registry
