#pragma once

#include <cstddef>
#include <memory>

#include <kjit/runtime/buffer.hpp>

namespace kjit {

namespace detail {
struct PoolState;
}

/// Stream-ordered device memory. What is freed stays in the pool for reuse until `trim`.
class KJIT_API Pool {
 public:
  /// A pool of its own, whose live buffers may total `max_bytes`; 0 for no limit.
  explicit Pool(const Context& context, std::size_t max_bytes = 0);

  /// Uninitialised memory, usable by work queued on `stream` from now on. Throws OutOfMemory.
  template <class T>
  Buffer<T> allocate(const Stream& stream, const Dims& shape) const {
    return Buffer<T>{allocate_memory(stream, shape, sizeof(T))};
  }

  /// The total size of the live buffers.
  std::size_t used_bytes() const noexcept;

  /// What the pool holds of the device's memory, in use or not.
  std::size_t reserved_bytes() const;

  /// Gives unused memory back to the device. A free counts once its stream has been synchronised.
  void trim() const;

 private:
  friend struct detail::Access;
  explicit Pool(std::shared_ptr<detail::PoolState> state) : state_{std::move(state)} {}

  detail::Memory allocate_memory(const Stream& stream, const Dims& shape, std::size_t element_bytes) const;

  std::shared_ptr<detail::PoolState> state_;
};

}  // namespace kjit
