#include "core/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit {
namespace {

/// Unlike fs::canonical, this follows a link to a file that does not exist yet.
fs::path without_links(fs::path path) {
  constexpr int most_links = 40;
  for (int links = 0; links < most_links; ++links) {
    std::error_code no_link;
    const fs::path next = fs::read_symlink(path, no_link);
    if (no_link) return path;
    path = path.parent_path() / next;
  }
  errno = ELOOP;
  fail_on_file("write", path);
}

void inherit_access(const FileDescriptor& file, const struct stat& old) {
  const bool same_group = ::fchown(file.get(), old.st_uid, old.st_gid) == 0 ||
                          ::fchown(file.get(), static_cast<uid_t>(-1), old.st_gid) == 0;
  ::fchmod(file.get(), old.st_mode & (same_group ? 0777U : 0707U));
}

}  // namespace

void fail_on_file(std::string_view action, const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail<FileError>("cannot {} {}: {}", action, quote(path.native()), reason);
}

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::string FileDescriptor::read_all(const fs::path& name, std::uint64_t max_bytes) const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) fail_on_file("read", name);
  const auto stated_size = static_cast<std::uint64_t>(status.st_size);

  std::string bytes;
  std::size_t size = 0;
  while (std::max(size, stated_size) <= max_bytes) {
    // One byte more than stated lets the read that finds the end go without growing the buffer.
    if (size == bytes.size()) bytes.resize(std::max({stated_size + 1, 2 * size, std::size_t{4096}}));
    const ssize_t count = ::read(descriptor_, bytes.data() + size, bytes.size() - size);
    if (count == 0) {
      bytes.resize(size);
      return bytes;
    }
    if (count > 0) size += static_cast<std::size_t>(count);
    if (count < 0 && errno != EINTR) fail_on_file("read", name);
  }
  fail<FileError>("{} is larger than the limit of {}", quote(name.native()), format_bytes(max_bytes));
}

void FileDescriptor::read_at(const fs::path& name, std::uint64_t offset, std::span<std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        ::pread(descriptor_, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (count == 0)
      fail<FileError>("{} is truncated: it ends at byte {}", quote(name.native()), offset + done);
    if (count > 0) done += static_cast<std::size_t>(count);
    if (count < 0 && errno != EINTR) fail_on_file("read", name);
  }
}

void FileDescriptor::write_all(const fs::path& name, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count > 0) bytes.remove_prefix(static_cast<std::size_t>(count));
    if (count < 0 && errno != EINTR) fail_on_file("write", name);
  }
}

std::string read_file(const fs::path& path, std::uint64_t max_bytes) {
  const FileDescriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  if (!file) fail_on_file("read", path);
  return file.read_all(path, max_bytes);
}

std::optional<std::string> read_file_if_present(const fs::path& path, std::uint64_t max_bytes) {
  const FileDescriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  if (file) return file.read_all(path, max_bytes);
  if (errno != ENOENT && errno != ENOTDIR) fail_on_file("read", path);
  return std::nullopt;
}

fs::path temporary_name(const fs::path& path) {
  std::random_device random;
  return fmt::format("{}.{:08x}{:08x}.tmp", path.native(), random(), random());
}

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  write_file_atomically(path, [&](const FileDescriptor& file) { file.write_all(path, bytes); });
}

void write_file_atomically(const fs::path& path, const std::function<void(const FileDescriptor&)>& write) {
  struct stat old {};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    const FileDescriptor stream{::open(path.c_str(), O_WRONLY | O_CLOEXEC)};
    if (!stream) fail_on_file("write", path);
    return write(stream);
  }
  const fs::path target = without_links(path);
  const fs::path temporary = temporary_name(target);
  const FileDescriptor file{
      ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, exists ? 0600 : 0666)};
  if (!file) fail_on_file("write", path);
  try {
    write(file);
    if (exists) inherit_access(file, old);
    if (::rename(temporary.c_str(), target.c_str()) == 0) return;
    if (errno != EBUSY) fail_on_file("write", path);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
  // A file that is a mount point cannot be replaced.
  std::error_code error;
  fs::copy_file(temporary, target, fs::copy_options::overwrite_existing, error);
  if (error)
    fail<FileError>("cannot write {}: {}; the new contents are in {}", quote(path.native()), error.message(),
                    quote(temporary.native()));
  ::unlink(temporary.c_str());
}

TemporaryFolder::TemporaryFolder()
    : path_{temporary_name(fs::absolute(environment("TMPDIR").value_or("/tmp")) / "kjit")} {
  if (::mkdir(path_.c_str(), 0700) != 0) fail_on_file("create, in TMPDIR,", path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void make_directories(const fs::path& path, mode_t mode) {
  if (path.empty() || ::mkdir(path.c_str(), mode) == 0 || errno == EEXIST) return;
  if (errno == ENOENT && path.has_relative_path()) {
    make_directories(path.parent_path(), mode);
    if (::mkdir(path.c_str(), mode) == 0 || errno == EEXIST) return;
  }
  fail_on_file("create", path);
}

}  // namespace kjit
