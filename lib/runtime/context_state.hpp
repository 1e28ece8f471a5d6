#pragma once

#include <map>
#include <memory>
#include <mutex>

#include <kjit/jit/binary.hpp>
#include <kjit/runtime/context.hpp>

#include "core/access.hpp"
#include "driver/context_scope.hpp"
#include "runtime/allocations.hpp"

namespace kjit {
class Staging;
}

namespace kjit::detail {

/// A retained primary context. There is one per device, and every handle on that device holds it.
class ContextState {
 public:
  explicit ContextState(int ordinal);
  ContextState(const ContextState&) = delete;
  ContextState& operator=(const ContextState&) = delete;
  ~ContextState();

  const Device& device() const noexcept { return device_; }
  driver::RelaxedScope enter() const noexcept { return {api_, context_}; }
  driver::ContextScope enter_to_launch() const noexcept { return {api_, context_}; }
  Allocations& allocations() noexcept { return allocations_; }

  /// Of the device's memory, now.
  std::size_t free_bytes() const;

  /// Tells this GPU from any other, in every process.
  std::int64_t identity() const;

  /// Modules stay loaded as long as the context, so no launch in flight or in a graph outlives its code.
  CUmodule load(const Binary& binary, std::size_t cubin);

  /// The size of each parameter of any loaded kernel. Those of kjit's are noted, because the driver tells
  /// their number only by failing, which compute-sanitizer reports as an error.
  std::vector<std::size_t> parameter_sizes(CUfunction function);
  void note_parameter_sizes(CUfunction function, std::vector<std::size_t> sizes);

  /// Throws unless `other` is this context; `what` names the handle that holds this one.
  void require_same(const ContextState& other, std::string_view what) const {
    if (this != &other) fail_other_device(other, what);
  }

  /// The pool of Context::pool(). Weak, because a pool holds its context.
  std::weak_ptr<PoolState> shared_pool;
  std::weak_ptr<Staging> staging;
  std::mutex staging_mutex;

 private:
  [[noreturn]] void fail_other_device(const ContextState& other, std::string_view what) const;

  const driver::Api& api_ = driver::api();
  Device device_;
  CUdevice handle_ = 0;
  CUcontext context_ = nullptr;
  Allocations allocations_;
  std::mutex modules_mutex_;
  std::map<std::string, CUmodule> modules_;
  std::map<CUfunction, std::vector<std::size_t>> parameter_sizes_;
};

using SharedContext = std::shared_ptr<ContextState>;

Device describe_device(int ordinal);

std::shared_ptr<PoolState> make_pool(const SharedContext& context, std::size_t max_bytes);

}  // namespace kjit::detail
