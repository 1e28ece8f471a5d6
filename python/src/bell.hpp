#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

namespace kjit::python {

/// Tells an event loop which replies have news, without the GIL: its file is readable while any has.
class Bell : public std::enable_shared_from_this<Bell> {
 public:
  Bell() {
    if (file_ < 0) throw std::system_error{errno, std::generic_category(), "eventfd"};
  }
  Bell(const Bell&) = delete;
  Bell& operator=(const Bell&) = delete;
  ~Bell() { ::close(file_); }

  int file() const { return file_; }

  void ring(std::int64_t tag) {
    const std::scoped_lock lock{mutex_};
    if (tags_.empty()) ::eventfd_write(file_, 1);
    tags_.push_back(tag);
  }

  std::vector<std::int64_t> answer() {
    const std::scoped_lock lock{mutex_};
    eventfd_t rings = 0;
    ::eventfd_read(file_, &rings);
    return std::exchange(tags_, {});
  }

 private:
  const int file_ = ::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  std::mutex mutex_;
  std::vector<std::int64_t> tags_;
};

}  // namespace kjit::python
