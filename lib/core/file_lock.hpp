#pragma once

#include <chrono>

#include "core/files.hpp"

namespace kjit {

/// An exclusive lock between processes. The kernel drops it when its holder dies, so it never goes stale.
class FileLock {
 public:
  /// Gives up, holding nothing, after `patience` or where the file cannot be made or locked.
  FileLock(fs::path path, std::chrono::milliseconds patience);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  bool held() const noexcept { return static_cast<bool>(file_); }

 private:
  fs::path path_;
  FileDescriptor file_;
};

}  // namespace kjit
