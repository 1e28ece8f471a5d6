#pragma once

#include <kjit/ops/gram_accumulator.hpp>

#include "bindings.hpp"
#include "core/log.hpp"

namespace kjit::python {

class NativeGram {
 public:
  NativeGram(int ordinal, GramAccumulator accumulator)
      : device{ordinal}, accumulator_{std::move(accumulator)} {}

  /// Other libraries cannot take memory from kjit's pool, so it goes back to the device.
  ~NativeGram() try {
    accumulator_.reset();
    stream_on(device).synchronize();
    context_of(device).pool().trim();
  } catch (const std::exception& error) {
    log::warn("gram: {}", error.what());
    return;
  }

  /// Calls `use(accumulator, stream)` without the GIL, one thread at a time.
  template <class Use>
  auto on(std::uintptr_t stream, const Use& use) {
    const ReleasedGil released;
    const std::scoped_lock lock{mutex_};
    return use(*accumulator_, stream_on(device, stream));
  }

  void merge(std::uintptr_t stream, NativeGram& other) {
    const ReleasedGil released;
    const std::scoped_lock lock{mutex_, other.mutex_};
    accumulator_->merge(stream_on(device, stream), *other.accumulator_);
  }

  const int device;

 private:
  std::recursive_mutex mutex_;
  std::optional<GramAccumulator> accumulator_;
};

}  // namespace kjit::python
