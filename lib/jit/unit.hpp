#pragma once

#include <cstdint>
#include <map>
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
  std::string name;  // which no other has
  std::string written;
  std::string identity = name;    // which is the same by whatever path it is reached
  std::set<std::string> paths{};  // those, which are relative if they lead into memory
  std::string respelt{};          // empty if that would change nothing

  /// With each plain #include respelt as the name of what it finds.
  const std::string& text() const { return respelt.empty() ? written : respelt; }
};

/// All that NVRTC is given for one compile.
struct Unit {
  Arch arch;
  std::vector<SourceFile>
      files;  // the roots, of which the main file is the first, and then what they include
  std::vector<std::string> options;
  std::set<std::string> kernels{};  // to instantiate

  // Where includes are looked for. The program's own folders come before the toolkit's.
  std::size_t roots = files.size();
  std::map<std::string, std::string> headers{};
  std::vector<std::filesystem::path> folders{};
  int own_folders = 0;

  // What came of that.
  bool complete = true;   // nothing is left to the compiler's own headers
  bool literal = true;    // the files' `text` says all that the search decides,
  std::string lookups{};  // and else this does
  bool by_name = true;    // in the files' `text`, every header that is looked for goes by its name
  std::set<std::string> absolute_names{};
  int most_parents = 0;  // ".." in a header's name

  /// The half of the cache key that does not depend on the compiler.
  std::string kernel_hash() const;
};

inline constexpr std::size_t kernel_hash_digits = 32;

/// Gathers a program's headers and settles its options.
Unit make_unit(const Program& program, Arch arch);

}  // namespace kjit::jit
