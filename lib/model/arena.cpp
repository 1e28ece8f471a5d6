#include "model/arena.hpp"

#include <utility>

#include <kjit/core/error.hpp>

#include "core/log.hpp"
#include "core/math.hpp"

namespace kjit::models {

Arena::~Arena() {
  try {
    buffers_.clear();
    stream.synchronize();
    context.pool().trim();
  } catch (const std::exception& error) {
    log::debug("a model's memory stays in the pool: {}", error.what());
  }
}

void Arena::add(TensorView& view, DType dtype, const Dims& shape) {
  view = {nullptr, dtype, context.device().ordinal, shape};
  waiting_.push_back(&view);
}

void Arena::allocate(std::string_view what) {
  const auto room_for = [](const TensorView* view) { return round_up(bytes_of(*view), 1024); };
  const std::vector<TensorView*> views = std::exchange(waiting_, {});
  std::int64_t total = 0;
  for (const TensorView* view : views) {
    if (__builtin_add_overflow(total, room_for(view), &total)) total = INT64_MAX;
  }
  std::byte* next = buffers_.emplace_back(buffer(total, what)).data();
  bytes_ += total;
  for (TensorView* view : views) view->data = std::exchange(next, next + room_for(view));
}

Buffer<std::byte> Arena::buffer(std::int64_t bytes, std::string_view what) const {
  try {
    return context.pool().allocate<std::byte>(stream, {bytes});
  } catch (const OutOfMemory& error) {
    throw OutOfMemory{error.code(), fmt::format("there is no room for {}: {}", what, error.what())};
  }
}

}  // namespace kjit::models
