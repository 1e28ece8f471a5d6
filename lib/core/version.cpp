#include <kjit/core/version.hpp>

namespace kjit {

std::string_view version() noexcept { return KJIT_VERSION; }

}  // namespace kjit
