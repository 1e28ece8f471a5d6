#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include <kjit/core/tensor.hpp>
#include <kjit/runtime/stream.hpp>

namespace kjit {

namespace detail {

/// The part of a buffer that does not depend on its element type.
class KJIT_API Memory {
 public:
  Memory() = default;
  Memory(Memory&&) noexcept = default;
  Memory& operator=(Memory&&) noexcept = default;

  static Memory pinned(const Context& context, const Dims& shape, std::size_t element_bytes);

  void* data() const noexcept { return owner_.get(); }
  int device() const noexcept { return device_; }
  Dims shape() const noexcept { return owner_.use_count() > 0 ? shape_ : Dims{0}; }
  std::size_t size() const noexcept { return owner_.use_count() > 0 ? size_ : 0; }
  void require_size(std::size_t host_elements) const;

 private:
  friend struct Access;
  Memory(std::shared_ptr<void> owner, const Dims& shape, int device);

  std::shared_ptr<void> owner_;
  Dims shape_;
  std::size_t size_ = 0;
  int device_ = 0;
};

}  // namespace detail

/// Dense device memory from a Pool. It is freed in the order of the stream that it was allocated on, so make
/// that stream wait for any other that uses it.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Buffer() = default;

  T* data() noexcept { return static_cast<T*>(memory_.data()); }
  const T* data() const noexcept { return static_cast<const T*>(memory_.data()); }
  Dims shape() const noexcept { return memory_.shape(); }
  std::size_t size() const noexcept { return memory_.size(); }
  std::size_t bytes() const noexcept { return size() * sizeof(T); }

  TensorView view() noexcept { return {data(), dtype_of<T>, memory_.device(), shape()}; }
  ConstTensorView view() const noexcept { return {data(), dtype_of<T>, memory_.device(), shape()}; }
  operator TensorView() noexcept { return view(); }
  operator ConstTensorView() const noexcept { return view(); }

  /// Queues a copy of exactly `size()` elements. Pinned memory must stay untouched until it has run.
  void upload(const Stream& stream, std::span<const T> source) {
    memory_.require_size(source.size());
    stream.copy(data(), source.data(), bytes());
  }

  /// Queues a copy of exactly `size()` elements. Synchronise before reading them.
  void download(const Stream& stream, std::span<T> destination) const {
    memory_.require_size(destination.size());
    stream.copy(destination.data(), data(), bytes());
  }

  /// Waits for the stream and returns the elements.
  std::vector<T> to_host(const Stream& stream) const {
    std::vector<T> elements(size());
    download(stream, elements);
    stream.synchronize();
    return elements;
  }

 private:
  friend class Pool;
  explicit Buffer(detail::Memory memory) : memory_{std::move(memory)} {}

  detail::Memory memory_;
};

/// Page-locked host memory, which copies reach without staging. It converts to a span.
template <class T>
class PinnedBuffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  PinnedBuffer() = default;
  PinnedBuffer(const Context& context, std::size_t size)
      : memory_{detail::Memory::pinned(context, size, sizeof(T))} {}

  std::size_t size() const noexcept { return memory_.size(); }
  T* data() noexcept { return static_cast<T*>(memory_.data()); }
  const T* data() const noexcept { return static_cast<const T*>(memory_.data()); }
  T* begin() noexcept { return data(); }
  const T* begin() const noexcept { return data(); }
  T* end() noexcept { return data() + size(); }
  const T* end() const noexcept { return data() + size(); }
  T& operator[](std::size_t index) noexcept { return data()[index]; }
  const T& operator[](std::size_t index) const noexcept { return data()[index]; }

 private:
  detail::Memory memory_;
};

}  // namespace kjit
