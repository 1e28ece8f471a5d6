#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <kjit/core/error.hpp>

namespace kjit {

namespace fs = std::filesystem;

/// A file could not be read or written. Most paths are the user's, so this counts as bad input.
class FileError : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// Throws a FileError for the current errno: "cannot <action> <path>: <reason>".
[[noreturn]] void fail_on_file(std::string_view action, const fs::path& path);

class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) noexcept : descriptor_{descriptor} {}
  FileDescriptor(FileDescriptor&& other) noexcept : descriptor_{std::exchange(other.descriptor_, -1)} {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~FileDescriptor();

  int get() const noexcept { return descriptor_; }
  explicit operator bool() const noexcept { return descriptor_ >= 0; }

  /// Everything up to the end, from a file or a pipe. `name` is for messages.
  std::string read_all(const fs::path& name, std::uint64_t max_bytes) const;
  /// Fills `bytes` from `offset` on, or throws.
  void read_at(const fs::path& name, std::uint64_t offset, std::span<std::byte> bytes) const;
  void write_all(const fs::path& name, std::string_view bytes) const;

 private:
  int descriptor_;
};

std::string read_file(const fs::path& path, std::uint64_t max_bytes);
std::optional<std::string> read_file_if_present(const fs::path& path, std::uint64_t max_bytes);

/// Readers see the old file or the whole new one. A writer that dies leaves `<name>.<random>.tmp` behind.
/// Links are followed, the old file's owner and mode are kept, and a FIFO or a device is written to.
void write_file_atomically(const fs::path& path, std::string_view bytes);
void write_file_atomically(const fs::path& path, const std::function<void(const FileDescriptor&)>& write);

/// A name beside `path` that no other thread or process will pick.
fs::path temporary_name(const fs::path& path);

/// A new folder for this user alone, which goes with all that is in it.
class TemporaryFolder {
 public:
  /// In TMPDIR.
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// Creates the missing folders of `path` with permissions `mode`. Those that exist keep theirs.
void make_directories(const fs::path& path, mode_t mode = 0777);

}  // namespace kjit
