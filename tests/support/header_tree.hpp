#pragma once

#include <regex>

#include "support/support.hpp"

namespace kjit::test {

inline constexpr std::string_view storing_sum =
    "\nextern \"C\" __global__ void k(unsigned* p) { *p = sum; }\n";

/// The constant that `storing_sum` stores.
inline std::string constant_in(const std::string& ptx) {
  std::smatch found;
  return std::regex_search(ptx, found, std::regex{R"(mov\.[ub]32\s+%r\d+, (-?\d+);)"}) ? found[1].str() : ptx;
}

/// Folders a and b, and a program that has both as its include_dirs.
struct HeaderTree : TempDir {
  Program program(std::string source) const {
    return {.source = std::move(source) += storing_sum, .include_dirs = {path() / "a", path() / "b"}};
  }

  std::string by_kjit(const Program& own) const {
    return constant_in(
        std::string{Compiler{Arch::sm_80, {.cache_dir = path() / "cache"}}.compile(own).binary().ptx()});
  }

  std::string sum_of(std::string source) const { return by_kjit(program(std::move(source))); }
};

}  // namespace kjit::test
