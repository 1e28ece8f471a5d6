#pragma once

#include <array>
#include <string_view>

#include <kjit/core/export.hpp>

namespace kjit {

/// A compile target. The value is the compute capability, so targets compare by age.
enum class Arch { sm_80 = 80, sm_86 = 86, sm_89 = 89, sm_90a = 90, sm_100 = 100, sm_120 = 120 };

inline constexpr std::array all_archs{Arch::sm_80,  Arch::sm_86,  Arch::sm_89,
                                      Arch::sm_90a, Arch::sm_100, Arch::sm_120};

KJIT_API std::string_view to_string(Arch arch) noexcept;

/// Reads "sm_90a", "SM_90", "90" or "9.0".
KJIT_API Arch parse_arch(std::string_view text);

}  // namespace kjit
