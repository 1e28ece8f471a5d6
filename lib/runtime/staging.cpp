#include "runtime/staging.hpp"

#include <algorithm>

#include "runtime/resource.hpp"

namespace kjit {

std::shared_ptr<Staging> Staging::of(const Context& context) {
  auto& state = state_of(context);
  const std::scoped_lock lock{state.staging_mutex};
  std::shared_ptr<Staging> staging = state.staging.lock();
  if (!staging) state.staging = staging = std::make_shared<Staging>(context);
  return staging;
}

Staging::Slot::Slot(const Context& context, const Stream& stream)
    : host{context, chunk_bytes},
      device{context.pool().allocate<std::byte>(stream, chunk_bytes)},
      host_free{context},
      device_free{context} {
  device_free.record(stream);
}

Staging::Staging(const Context& context)
    : copies_{context}, slots_{{{context, copies_}, {context, copies_}}} {}

Staging::~Staging() {
  const auto cuda = state_of(copies_).context->enter();
  for (Slot& slot : slots_) {
    cuda->EventSynchronize.unchecked(state_of(slot.device_free).handle);
    slot.device = {};
  }
  cuda->StreamSynchronize.unchecked(copies_.handle());  // or a trim would not see that they are free
}

void Staging::upload(const Stream& stream, std::size_t items, std::size_t item_bytes, const Visit& fill,
                     const Visit& use) {
  const std::scoped_lock lock{mutex_};
  const std::size_t step = chunk_bytes / item_bytes;
  for (std::size_t first = 0; first < items; first += step) {
    const std::size_t count = std::min(step, items - first);
    Slot& slot = next_slot();
    slot.host_free.synchronize();
    fill(first, count, slot.host.data());
    copies_.wait(slot.device_free);
    copies_.copy(slot.device.data(), slot.host.data(), count * item_bytes);
    slot.host_free.record(copies_);
    stream.wait(slot.host_free);
    slot.device_free.record(stream);  // in case `use` throws
    use(first, count, slot.device.data());
    slot.device_free.record(stream);
  }
}

void Staging::download(const Stream& stream, std::size_t items, std::size_t item_bytes, const Visit& fill,
                       const Visit& use) {
  const std::scoped_lock lock{mutex_};
  const std::size_t step = chunk_bytes / item_bytes;
  const auto start = [&](std::size_t first) -> Slot* {
    if (first >= items) return nullptr;
    const std::size_t count = std::min(step, items - first);
    Slot& slot = next_slot();
    stream.wait(slot.device_free);
    fill(first, count, slot.device.data());
    stream.copy(slot.host.data(), slot.device.data(), count * item_bytes);
    slot.host_free.record(stream);
    slot.device_free.record(stream);
    return &slot;
  };
  Slot* next = start(0);
  for (std::size_t first = 0; first < items; first += step) {
    Slot* slot = std::exchange(next, start(first + step));
    slot->host_free.synchronize();
    use(first, std::min(step, items - first), slot->host.data());
  }
}

}  // namespace kjit
