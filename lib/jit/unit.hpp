#pragma once

#include <cstdint>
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

  /// The half of the cache key that does not depend on NVRTC's build.
  std::string kernel_hash() const;

  /// The files in one text, for reading.
  std::string listing() const;
};

inline constexpr std::size_t kernel_hash_digits = 32;

/// Gathers a program's headers and settles its options.
Unit make_unit(const Program& program, Arch arch);

}  // namespace kjit::jit
