#include <kjit/core/tensor.hpp>

#include <algorithm>
#include <optional>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit {
namespace {

/// Strides that walk a view's elements in row-major order under `new_shape`, if there are any.
std::optional<Dims> reshaped_strides(const Dims& shape, const Dims& strides, const Dims& new_shape) {
  Dims new_strides = new_shape.dense_strides();
  if (shape.elements() == 0) return new_strides;

  // From the innermost axis out, `run` elements at one even `stride` are left for new axes to take.
  int axis = shape.rank();
  std::int64_t run = 1;
  std::int64_t stride = 1;
  for (int new_axis = new_shape.rank() - 1; new_axis >= 0; --new_axis) {
    while (run % new_shape[new_axis] != 0) {
      if (shape[--axis] == 1) continue;
      if (run == 1) stride = strides[axis];
      if (strides[axis] != stride * run) return std::nullopt;
      run *= shape[axis];
    }
    new_strides[new_axis] = stride;
    stride *= new_shape[new_axis];
    run /= new_shape[new_axis];
  }
  return new_strides;
}

}  // namespace

Dims::Dims(std::span<const std::int64_t> values) : rank_{static_cast<int>(values.size())} {
  if (values.size() > max_rank) fail("a tensor has at most {} axes, got {}", max_rank, values.size());
  std::ranges::copy(values, values_.begin());
}

std::int64_t Dims::elements() const {
  std::int64_t count = 1;
  for (const std::int64_t extent : *this) {
    if (extent < 0) fail("shape {} has a negative extent", to_string(*this));
    if (__builtin_mul_overflow(count, extent, &count)) fail("shape {} overflows 64 bits", to_string(*this));
  }
  return count;
}

std::string to_string(const Dims& dims) {
  std::vector<std::string> extents;
  for (const std::int64_t extent : dims) extents.push_back(std::to_string(extent));
  return fmt::format("[{}]", join(extents));
}

template <class Void>
BasicTensorView<Void> BasicTensorView<Void>::slice(int axis, std::int64_t begin, std::int64_t end) const {
  if (axis < 0 || axis >= shape.rank() || begin < 0 || begin > end || end > shape[axis]) {
    fail("slice: [{}, {}) of axis {} lies outside shape {}", begin, end, axis, to_string(shape));
  }
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  BasicTensorView part = *this;
  part.shape[axis] = end - begin;
  if (data != nullptr) {
    part.data = static_cast<Byte*>(data) + begin * strides[axis] * static_cast<std::int64_t>(size_of(dtype));
  }
  return part;
}

template <class Void>
BasicTensorView<Void> BasicTensorView<Void>::reshape(const Dims& new_shape) const {
  if (new_shape.elements() != shape.elements()) {
    fail("reshape: {} and {} differ in element count", to_string(shape), to_string(new_shape));
  }
  const auto new_strides = reshaped_strides(shape, strides, new_shape);
  if (!new_strides) {
    fail("reshape: shape {} with strides {} cannot be seen as {} without a copy", to_string(shape),
         to_string(strides), to_string(new_shape));
  }
  return {data, dtype, device, new_shape, *new_strides};
}

template <class Void>
BasicTensorView<Void> BasicTensorView<Void>::transpose(int first, int second) const {
  if (std::min(first, second) < 0 || std::max(first, second) >= shape.rank()) {
    fail("transpose: shape {} has no axes {} and {}", to_string(shape), first, second);
  }
  BasicTensorView swapped = *this;
  std::swap(swapped.shape[first], swapped.shape[second]);
  std::swap(swapped.strides[first], swapped.strides[second]);
  return swapped;
}

template struct BasicTensorView<void>;
template struct BasicTensorView<const void>;

}  // namespace kjit
