#pragma once

#include <memory>

#include <kjit/runtime/device.hpp>
#include <kjit/runtime/pool.hpp>

namespace kjit {

namespace detail {
class ContextState;
}

/// A device's primary context, which PyTorch and the CUDA runtime use too.
///
/// Like kjit's other handles it may be copied, used from any thread and destroyed in any order. No call
/// changes which context is current on its thread.
class KJIT_API Context {
 public:
  /// Throws Unavailable without a driver or a GPU.
  explicit Context(int ordinal = 0);

  const Device& device() const noexcept;

  /// The pool that all Contexts of this device share.
  const Pool& pool() const noexcept { return pool_; }

  /// Waits for all work on the device.
  void synchronize() const;

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::ContextState> state_;
  Pool pool_;
};

}  // namespace kjit
