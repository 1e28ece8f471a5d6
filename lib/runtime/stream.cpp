#include <kjit/runtime/stream.hpp>

#include <kjit/runtime/event.hpp>

#include "runtime/resource.hpp"

namespace kjit {

using detail::Access;
using driver::to_device_pointer;

bool detail::StreamState::capturing() const {
  if (chain != nullptr) return true;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  context->enter()->StreamIsCapturing(handle, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool detail::StreamState::is_idle() const {
  const CUresult result = context->enter()->StreamQuery.unchecked(handle);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) driver::fail_call(result, "cuStreamQuery");
  return result == CUDA_SUCCESS;
}

Stream::Stream(const Context& context)
    : state_{std::make_shared<detail::StreamState>(Access::state(context))} {
  state_->context->enter()->StreamCreate(&state_->handle, CU_STREAM_NON_BLOCKING);
}

Stream Stream::borrow(const Context& context, CUstream handle) {
  auto state = std::make_shared<detail::StreamState>(Access::state(context));
  state->handle = handle;
  state->owned = false;
  return Stream{std::move(state)};
}

CUstream Stream::handle() const noexcept { return state_->handle; }

void Stream::synchronize() const { state_->context->enter()->StreamSynchronize(handle()); }

void Stream::wait(const Event& event) const {
  state_->context->enter()->StreamWaitEvent(handle(), state_of(event).handle, 0);
}

void Stream::copy(void* destination, const void* source, std::size_t bytes) const {
  if (bytes == 0) return;
  state_->context->enter()->MemcpyAsync(to_device_pointer(destination), to_device_pointer(source), bytes,
                                        handle());
}

void Stream::fill(void* destination, std::byte value, std::size_t bytes) const {
  if (bytes == 0) return;
  state_->context->enter()->MemsetD8Async(to_device_pointer(destination), static_cast<unsigned char>(value),
                                          bytes, handle());
}

}  // namespace kjit
