#include "ops/tensor_checker.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"

namespace kjit::ops {
namespace {

bool is_empty(const Dims& shape) { return std::ranges::find(shape, 0) != shape.end(); }

[[noreturn, gnu::cold]] void fail_device(std::string_view name, int expected, int given) {
  const auto place = [](int device) {
    return device == host_device ? "in host memory" : fmt::format("on GPU {}", device);
  };
  fail("{}: expected a tensor {}, got one {}", name, place(expected), place(given));
}

DType index_dtype(std::string_view name, const ConstTensorView& view) {
  if (view.dtype != DType::i32 && view.dtype != DType::i64) {
    fail("{}: expected dtype i32 or i64, got {}", name, to_string(view.dtype));
  }
  return view.dtype;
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

void TensorChecker::dense(std::string_view name, const ConstTensorView& view) const {
  check(name, view, view.shape, dtype_);
  if (!view.is_dense())
    fail("{}: expected a contiguous tensor, got shape {} with strides {}", name, to_string(view.shape),
         to_string(view.strides));
}

int TensorChecker::count(std::string_view name, const ConstTensorView& view, int axis, int most) {
  if (extent(name, view, axis) > most)
    fail("{}: axis {} may be {} long, got {}", name, axis, most, to_string(view.shape));
  return static_cast<int>(view.shape[axis]);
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
  check(name, view, {count}, index_dtype(name, view));
  return {view.data, view.strides[0], view.dtype == DType::i64};
}

device::Ragged TensorChecker::ragged(const ConstTensorView& offsets, int tokens, int most_sequences) const {
  if (!offsets) return {{}, 1, tokens};
  const int entries = count("offsets", offsets, 0, most_sequences + 1);
  if (entries == 0) fail("offsets: expected one more than there are sequences, got none");
  return {indices("offsets", offsets, entries), entries - 1, tokens};
}

device::Indices TensorChecker::index_table(std::string_view name, const ConstTensorView& view,
                                           std::int64_t rows, std::int64_t columns) {
  return {require(name, view, {rows, columns}, index_dtype(name, view)), 1, view.dtype == DType::i64};
}

device::OutputRows TensorChecker::per_head(std::string_view name, const TensorView& view, std::int64_t batch,
                                           int count) {
  if (!view) return {};
  return {require(name, view, {batch, count}, DType::f32), view.strides[0], 1};
}

device::Scales TensorChecker::scales(std::string_view name, const ConstTensorView& view, int count,
                                     bool fp8) const {
  if (!view) return {};
  if (!fp8) fail_unwanted(name, "the spec's cache_dtype is not e4m3");
  const bool shared = view.shape == Dims{} || view.shape == Dims{1};
  check(name, view, shared ? view.shape : Dims{count}, DType::f32);
  return {static_cast<const float*>(view.data), shared ? 0 : view.strides[0]};
}

device::RowFloats TensorChecker::row_floats(std::string_view name, const ConstTensorView& view,
                                            std::int64_t rows, float all) const {
  if (!view) return {nullptr, 0, all};
  check(name, view, {rows}, DType::f32);
  return {static_cast<const float*>(view.data), view.strides[0], all};
}

void* TensorChecker::workspace(const TensorView& view, std::int64_t bytes) const {
  if (!view) return nullptr;
  TensorChecker own{device_, view.dtype};
  own.require("workspace", view, {extent("workspace", view, 0)});
  own.require_aligned("workspace");
  const std::int64_t given = view.shape[0] * static_cast<std::int64_t>(size_of(view.dtype));
  if (given < bytes) fail("workspace: expected at least {} bytes, got {}", bytes, given);
  return view.data;
}

void TensorChecker::require_aligned(std::string_view name, std::size_t bytes) {
  if (std::exchange(address_bits_, 0) % bytes != 0)
    fail("{}: its address and its strides must be multiples of {} bytes", name, bytes);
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
