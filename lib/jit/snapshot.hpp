#pragma once

#include "core/files.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

/// A unit's files in a temporary folder, laid out as they were found. NVRTC matches a header in memory by its
/// spelling alone, but searches folders as nvcc does; and it finds no file here that the key does not cover.
class Snapshot {
 public:
  explicit Snapshot(const Unit& unit);

  /// What NVRTC is to compile in that unit's place.
  const Unit& unit() const { return unit_; }

 private:
  fs::path mirror(const fs::path& path) const;

  /// Makes each folder and link on the way, and gives where that leads.
  const fs::path& place_folder(const fs::path& folder);

  TemporaryFolder root_;
  fs::path padding_;  // so that ".." leads to nothing outside
  std::map<fs::path, fs::path> folders_{{"", ""}};
  Unit unit_;
};

}  // namespace kjit::jit
