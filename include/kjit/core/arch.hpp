#pragma once

#include <array>
#include <string_view>

#include <kjit/core/export.hpp>

namespace kjit {

/// A compile target. Targets compare by age. One that ends in "a" has its own chip's instructions, and runs
/// on no other.
enum class Arch {
  sm_80 = 80,
  sm_86 = 86,
  sm_89 = 89,
  sm_90a = 90,
  sm_100 = 100,
  sm_100a = 101,
  sm_120 = 120,
  sm_120a = 121
};

/// Those that a GPU takes by default, which kjit's ops are written for.
inline constexpr std::array all_archs{Arch::sm_80,  Arch::sm_86,  Arch::sm_89,
                                      Arch::sm_90a, Arch::sm_100, Arch::sm_120};

/// 100 for sm_100 and for sm_100a.
constexpr int compute_capability(Arch arch) noexcept {
  return static_cast<int>(arch) - (arch == Arch::sm_100a || arch == Arch::sm_120a ? 1 : 0);
}

KJIT_API std::string_view to_string(Arch arch) noexcept;

/// Reads "sm_90a", "SM_90", "90" or "9.0".
KJIT_API Arch parse_arch(std::string_view text);

}  // namespace kjit
