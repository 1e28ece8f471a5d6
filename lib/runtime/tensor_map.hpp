// Describes a tensor to Hopper's TMA.
#pragma once

#include <cstdint>
#include <span>

#include <kjit/runtime/stream.hpp>

#include "kernels_src/matrix/schedule.h"

namespace kjit::detail {

/// An axis of a tensor, and how much of it one copy takes. All three count elements.
struct MappedAxis {
  std::int64_t size;
  std::int64_t stride;
  int box;
};

enum class MappedAs {
  panels,  // of 16-bit elements, swizzled
  words,   // this and the next, as they are
  double_words,
};

/// There are up to four axes, the innermost first.
device::TensorMap tensor_map(const Stream& stream, const void* data, std::span<const MappedAxis> axes,
                             MappedAs form);

}  // namespace kjit::detail
