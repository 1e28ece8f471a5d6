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

/// Also keeps this thread's calls from spoiling a capture of a stream that they do not touch. By default the
/// driver refuses to make a pool or pinned memory during any capture, and ends that capture too.
class RelaxedScope : public ContextScope {
 public:
  RelaxedScope(const Api& table, CUcontext context) noexcept : ContextScope{table, context} { swap_mode(); }
  ~RelaxedScope() { swap_mode(); }

 private:
  void swap_mode() noexcept { (*this)->ThreadExchangeStreamCaptureMode.unchecked(&mode_); }

  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace kjit::driver
