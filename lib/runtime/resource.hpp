#pragma once

#include <kjit/runtime/stream.hpp>

#include "runtime/context_state.hpp"

namespace kjit::detail {

/// A driver object that its context outlives. `Destroy` is the member of driver::Api that ends it.
template <class Handle, auto Destroy>
struct Resource {
  explicit Resource(SharedContext owner) : context{std::move(owner)} {}
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  ~Resource() {
    if (handle == nullptr || !owned) return;
    const auto cuda = context->enter();
    ((*cuda).*Destroy).unchecked(handle);
  }

  SharedContext context;
  Handle handle = nullptr;
  bool owned = true;
};

class KernelChain;

struct StreamState : Resource<CUstream, &driver::Api::StreamDestroy> {
  using Resource::Resource;

  bool capturing() const;
  bool is_idle() const;

  KernelChain* chain = nullptr;  // takes the stream's launches, while there is one
};

struct EventState : Resource<CUevent, &driver::Api::EventDestroy> {
  using Resource::Resource;
};

}  // namespace kjit::detail
