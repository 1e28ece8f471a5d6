#pragma once

#include <mutex>
#include <set>
#include <string>

#include "core/files.hpp"
#include "core/json.hpp"

namespace kjit::jit {

/// Keeps a spec file of all the specs that some processes used.
class SpecRecorder {
 public:
  explicit SpecRecorder(const fs::path& file) : file_{fs::absolute(file)} {}

  /// Writes at once, so that a process that is killed loses nothing. Failure is a warning.
  void add(const Json& spec);

 private:
  fs::path file_;
  std::mutex mutex_;
  std::set<std::string> seen_;
};

}  // namespace kjit::jit
