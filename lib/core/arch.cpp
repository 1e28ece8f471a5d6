#include <kjit/core/arch.hpp>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit {

std::string_view to_string(Arch arch) noexcept {
  switch (arch) {
    case Arch::sm_80:
      return "sm_80";
    case Arch::sm_86:
      return "sm_86";
    case Arch::sm_89:
      return "sm_89";
    case Arch::sm_90a:
      return "sm_90a";
    case Arch::sm_100:
      return "sm_100";
    case Arch::sm_100a:
      return "sm_100a";
    case Arch::sm_120:
      return "sm_120";
    case Arch::sm_120a:
      return "sm_120a";
  }
  return "unknown";
}

Arch parse_arch(std::string_view text) {
  std::string bare = lowercase(trim(text));
  if (bare.starts_with("sm")) bare.erase(0, 2);
  std::erase_if(bare, [](char c) { return c == '_' || c == '.'; });

  std::vector<std::string_view> names;
  std::vector<Arch> targets{all_archs.begin(), all_archs.end()};
  targets.insert(targets.end(), {Arch::sm_100a, Arch::sm_120a});
  for (const Arch arch : targets) {
    names.push_back(to_string(arch));
    if (bare == names.back().substr(3) || bare == std::to_string(compute_capability(arch))) return arch;
  }
  fail("unknown target {}; expected one of {}", quote(text), join(names));
}

}  // namespace kjit
