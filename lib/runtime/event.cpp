#include <kjit/runtime/event.hpp>

#include "runtime/resource.hpp"

namespace kjit {

Event::Event(const Context& context)
    : state_{std::make_shared<detail::EventState>(detail::Access::state(context))} {
  state_->context->enter()->EventCreate(&state_->handle, CU_EVENT_DEFAULT);
}

void Event::record(const Stream& stream) const {
  state_->context->require_same(*state_of(stream).context, "event");
  state_->context->enter()->EventRecord(state_->handle, stream.handle());
}

bool Event::reached() const {
  const CUresult result = state_->context->enter()->EventQuery.unchecked(state_->handle);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) driver::fail_call(result, "cuEventQuery");
  return result == CUDA_SUCCESS;
}

void Event::synchronize() const { state_->context->enter()->EventSynchronize(state_->handle); }

double Event::microseconds_since(const Event& start) const {
  start.synchronize();
  synchronize();
  float milliseconds = 0;
  state_->context->enter()->EventElapsedTime(&milliseconds, start.state_->handle, state_->handle);
  return 1e3 * milliseconds;
}

}  // namespace kjit
