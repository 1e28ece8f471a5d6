// Moves data of any size between ordinary host memory and a GPU, through a bounded amount of pinned memory.
#pragma once

#include <array>
#include <functional>
#include <mutex>

#include <kjit/runtime/context.hpp>
#include <kjit/runtime/event.hpp>

namespace kjit {

/// The host works on one chunk while the GPU copies and works on another. Threads take turns to use it.
class Staging {
 public:
  static constexpr std::size_t chunk_bytes = 32U << 20U;

  /// `count` items from `first` on, in host or in device memory.
  using Visit = std::function<void(std::size_t first, std::size_t count, std::byte* chunk)>;

  /// The one that all users of the device share, for as long as any holds it.
  static std::shared_ptr<Staging> of(const Context& context);

  explicit Staging(const Context& context);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// `fill` writes each chunk on the host, and `use` queues work on its copy. That work is not waited for.
  void upload(const Stream& stream, std::size_t items, std::size_t item_bytes, const Visit& fill,
              const Visit& use);

  /// `fill` queues work that writes each chunk on the device, and `use` reads its copy.
  void download(const Stream& stream, std::size_t items, std::size_t item_bytes, const Visit& fill,
                const Visit& use);

 private:
  struct Slot {
    Slot(const Context& context, const Stream& stream);

    PinnedBuffer<std::byte> host;
    Buffer<std::byte> device;
    Event host_free;
    Event device_free;
  };

  Slot& next_slot() { return slots_.at(turn_++ % slots_.size()); }

  std::mutex mutex_;
  Stream copies_;
  std::array<Slot, 2> slots_;
  std::size_t turn_ = 0;
};

}  // namespace kjit
