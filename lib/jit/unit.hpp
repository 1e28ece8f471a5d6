#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <kjit/core/arch.hpp>
#include <kjit/jit/program.hpp>

namespace kjit::jit {

inline constexpr std::uint64_t max_source_bytes = 64U << 20U;
inline constexpr std::size_t max_source_files = 4096;

struct SourceFile {
  std::string name;
  std::string text;
};

/// All that NVRTC is given for one compile. It refers to nothing outside itself.
struct Unit {
  Arch arch;
  std::vector<SourceFile> files;  // the main file, then what it includes
  std::vector<std::string> options;
  std::set<std::string> kernels{};  // to instantiate
  std::set<std::string> missing{};  // includes that are left to the compiler's own headers

  /// The half of the cache key that does not depend on the compiler.
  std::string kernel_hash() const;
};

inline constexpr std::size_t kernel_hash_digits = 32;

/// Gathers a program's headers and settles its options.
Unit make_unit(const Program& program, Arch arch);

}  // namespace kjit::jit
