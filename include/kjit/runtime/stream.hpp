#pragma once

#include <cstddef>
#include <memory>

#include <kjit/core/export.hpp>

struct CUstream_st;  // what CUstream and cudaStream_t point to

namespace kjit {

class Context;
class Event;
namespace detail {
struct StreamState;
}

/// An ordered queue of GPU work. Copies refer to the same queue.
class KJIT_API Stream {
 public:
  /// A new stream, which does not synchronise with the default one.
  explicit Stream(const Context& context);

  /// Somebody else's stream in the same context; null is the default stream. It must outlive this handle and
  /// the buffers allocated on it.
  static Stream borrow(const Context& context, CUstream_st* handle);

  CUstream_st* handle() const noexcept;

  void synchronize() const;

  /// Later work waits until the event's last record is reached.
  void wait(const Event& event) const;

  /// Queues a copy between any two of device, pinned and ordinary memory.
  void copy(void* destination, const void* source, std::size_t bytes) const;

  /// Queues the setting of device memory to one byte value.
  void fill(void* destination, std::byte value, std::size_t bytes) const;

 private:
  friend struct detail::Access;
  explicit Stream(std::shared_ptr<detail::StreamState> state) : state_{std::move(state)} {}

  std::shared_ptr<detail::StreamState> state_;
};

}  // namespace kjit
