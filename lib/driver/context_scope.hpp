#pragma once

#include "driver/api.hpp"

namespace kjit::driver {

/// Makes a context current on this thread, and restores the caller's at the end of the scope.
/// It never throws: if the switch fails, so does the call made inside it, with the driver's reason.
class ContextScope {
 public:
  ContextScope(const Api& table, CUcontext context) noexcept : api_{table} {
    CUcontext current = nullptr;
    api_.CtxGetCurrent.unchecked(&current);
    pushed_ = current != context && api_.CtxPushCurrent.unchecked(context) == CUDA_SUCCESS;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) api_.CtxPopCurrent.unchecked(&popped);
  }

  /// For a single call: `context.enter()->StreamSynchronize(stream)`.
  const Api* operator->() const noexcept { return &api_; }
  const Api& operator*() const noexcept { return api_; }

 private:
  const Api& api_;
  bool pushed_;
};

}  // namespace kjit::driver
