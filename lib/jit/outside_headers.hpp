// Headers that belong with the compiler, and not with a program: the standard library's and the toolkit's.
#pragma once

#include "core/files.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

/// A program's own files, and what one compiler adds to them.
class CompletedUnit {
 public:
  /// Gathers what `own` lacks, from the toolkit of the NVRTC at `nvrtc`.
  CompletedUnit(Unit own, const fs::path& nvrtc);

  /// The same with the integer types and maths constants declared ahead of the source. Only a program that
  /// fails without them gets them, since they would clash with its own.
  CompletedUnit with_prelude() const;
  static bool prelude_mends(std::string_view log);

  /// The second half of the cache key: NVRTC's build, or a hash of that and all that was added.
  std::string compiler_id(const std::string& nvrtc_build) const;

  /// The program's files in one text, for reading, and the names of the others.
  std::string listing() const;

  /// What to do about a header that the log calls missing, if it does.
  std::string remedy_for(std::string_view log) const;

  Unit unit;

 private:
  std::size_t own_files_;
  std::vector<fs::path> toolkit_;
};

}  // namespace kjit::jit
