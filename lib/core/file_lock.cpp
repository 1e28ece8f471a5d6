#include "core/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

namespace kjit {
namespace {

/// Holders unlink the file as they leave, and a lock on an unlinked file keeps nobody out.
bool is_linked(const FileDescriptor& file) {
  struct stat status {};
  return ::fstat(file.get(), &status) == 0 && status.st_nlink > 0;
}

}  // namespace

FileLock::FileLock(fs::path path, std::chrono::milliseconds patience) : path_{std::move(path)} {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (true) {
    FileDescriptor file{::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)};
    if (!file) return;
    const bool locked = ::flock(file.get(), LOCK_EX | LOCK_NB) == 0;
    if (locked && is_linked(file)) {
      file_ = std::move(file);
      return;
    }
    if ((!locked && errno != EWOULDBLOCK) || std::chrono::steady_clock::now() >= deadline) return;
    std::this_thread::sleep_for(std::chrono::milliseconds{5});
  }
}

FileLock::~FileLock() {
  if (file_) ::unlink(path_.c_str());
}

}  // namespace kjit
