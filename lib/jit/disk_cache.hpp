#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/file_lock.hpp"
#include "core/files.hpp"
#include "jit/entry.hpp"

namespace kjit::jit {

/// KJIT_CACHE_DIR, or kjit under XDG_CACHE_HOME or ~/.cache.
fs::path default_cache_dir();

/// KJIT_CACHE_SIZE, or 1 GiB.
std::uint64_t default_cache_bytes();

/// A folder of entries, one file each, that any number of threads and processes may share.
class DiskCache {
 public:
  struct Item {
    std::string key;
    std::uint64_t bytes;
    fs::file_time_type last_used;
  };

  DiskCache(const fs::path& folder, std::uint64_t max_bytes);

  const fs::path& folder() const noexcept { return folder_; }
  std::uint64_t max_bytes() const noexcept { return max_bytes_; }
  fs::path path_of(std::string_view key) const;

  /// Where an entry with line information has its source files. They go when it does.
  fs::path sources_of(std::string_view key) const;

  /// The entry, marked as just used. A damaged one is removed with a warning, and counts as missing.
  std::optional<Entry> load(const std::string& key) const;

  /// The entry, if there is one, without marking it. Throws InvalidArgument if it is damaged.
  std::optional<Entry> read(const std::string& key) const;

  /// Keeps other processes from compiling the same key meanwhile.
  FileLock lock(const std::string& key) const;

  /// Adds the entry and evicts down to the size limit. Failure is a warning, given once.
  void store(const Entry& entry) const;

  /// Most recently used first.
  std::vector<Item> list() const;

  /// Removes the least recently used entries until the rest fit `bytes`, and returns them.
  std::vector<Item> prune(std::uint64_t bytes) const;

  void remove(std::string_view key) const;

  /// Creates the folder if need be, for its owner alone.
  void create() const;

 private:
  void remove_leftovers() const;

  fs::path folder_;
  std::uint64_t max_bytes_;
  mutable std::atomic<bool> warned_ = false;
};

}  // namespace kjit::jit
