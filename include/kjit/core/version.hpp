#pragma once

#include <string_view>

#include <kjit/core/export.hpp>

namespace kjit {

/// The linked library's version, as "major.minor.patch".
KJIT_API std::string_view version() noexcept;

}  // namespace kjit
