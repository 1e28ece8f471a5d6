#include "ops/tensor_checker.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"

namespace kjit::ops {
namespace {

bool is_empty(const Dims& shape) { return std::ranges::find(shape, 0) != shape.end(); }

[[noreturn, gnu::cold]] void fail_device(std::string_view name, int expected, int given) {
  fail("{}: expected a tensor on GPU {}, got one {}", name, expected,
       given == host_device ? "in host memory" : fmt::format("on GPU {}", given));
}

}  // namespace

template <class Void>
void TensorChecker::check(std::string_view name, const BasicTensorView<Void>& view, const Dims& shape,
                          DType dtype) const {
  if (!view) fail("{} is missing: expected {} of shape {}", name, to_string(dtype), to_string(shape));
  if (view.device != device_) fail_device(name, device_, view.device);
  if (view.dtype != dtype)
    fail("{}: expected dtype {}, got {}", name, to_string(dtype), to_string(view.dtype));
  if (view.shape != shape)
    fail("{}: expected shape {}, got {}", name, to_string(shape), to_string(view.shape));
  if (view.strides.rank() != shape.rank()) {
    fail("{}: expected {} strides, got {}", name, shape.rank(), to_string(view.strides));
  }
  if (view.data == nullptr && !is_empty(shape)) fail("{}: its data pointer is null", name);
  if ((reinterpret_cast<std::uintptr_t>(view.data) & (size_of(dtype) - 1)) != 0) {
    fail("{}: its address is not a multiple of the {} bytes of an element", name, size_of(dtype));
  }
}

template <class Void>
void TensorChecker::check_rows(std::string_view name, const BasicTensorView<Void>& view) {
  const int last = view.shape.rank() - 1;
  if (view.strides[last] != 1 && view.shape[last] > 1 && !is_empty(view.shape)) {
    fail("{}: expected a last stride of 1, got strides {}", name, to_string(view.strides));
  }
  std::uint64_t strides = 0;
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] > 1) strides |= static_cast<std::uint64_t>(view.strides[axis]);
  }
  address_bits_ |= reinterpret_cast<std::uintptr_t>(view.data) | strides * size_of(view.dtype);
}

template void TensorChecker::check(std::string_view, const TensorView&, const Dims&, DType) const;
template void TensorChecker::check(std::string_view, const ConstTensorView&, const Dims&, DType) const;
template void TensorChecker::check_rows(std::string_view, const TensorView&);
template void TensorChecker::check_rows(std::string_view, const ConstTensorView&);

void TensorChecker::check_distinct(std::string_view name, const TensorView& view) {
  // Each axis must step over all that the axes with smaller strides span.
  const auto step = [&](int axis) { return static_cast<std::uint64_t>(std::abs(view.strides[axis])); };
  const int rank = view.shape.rank();
  for (int axis = 0; axis < rank; ++axis) {
    if (view.shape[axis] <= 1) continue;
    std::uint64_t span = 0;
    for (int other = 0; other < rank; ++other) {
      if (other != axis && step(other) <= step(axis)) span += step(other) * (view.shape[other] - 1);
    }
    if (step(axis) <= span && !is_empty(view.shape)) {
      fail("{}: an output must not overlap itself, got shape {} with strides {}", name, to_string(view.shape),
           to_string(view.strides));
    }
  }
}

const void* TensorChecker::weight(std::string_view name, const ConstTensorView& view, int width, bool needed,
                                  std::string_view why_not) {
  if (needed) return require(name, view, {width});
  forbid(name, view, why_not);
  return nullptr;
}

device::Indices TensorChecker::indices(std::string_view name, const ConstTensorView& view,
                                       std::int64_t count) const {
  if (!view) return {};
  if (view.dtype != DType::i32 && view.dtype != DType::i64) {
    fail("{}: expected dtype i32 or i64, got {}", name, to_string(view.dtype));
  }
  check(name, view, {count}, view.dtype);
  return {view.data, view.strides[0], view.dtype == DType::i64};
}

void TensorChecker::fail_extent(std::string_view name, const ConstTensorView& view, int axis) {
  if (!view) fail("{} is missing", name);
  if (axis < view.shape.rank()) fail("{}: the shape {} has a negative extent", name, to_string(view.shape));
  fail("{}: expected at least {} axes, got shape {}", name, axis + 1, to_string(view.shape));
}

void TensorChecker::fail_unwanted(std::string_view name, std::string_view why) {
  fail("{} was given, but {}", name, why);
}

}  // namespace kjit::ops
