#include "registry/guarded_tensor.hpp"

#include <algorithm>

#include "core/math.hpp"
#include "core/parallel.hpp"
#include "registry/operands.hpp"

namespace kjit::registry {
namespace {

constexpr std::size_t guard_bytes = 4096;

std::int64_t stride_over(std::int64_t span, Layout layout) {
  if (layout == Layout::dense) return span;
  return layout == Layout::padded ? round_up(span, 16) + 16 : (span + 1) | 1;
}

}  // namespace

GuardedTensor::GuardedTensor(DType dtype, const Dims& shape, Layout layout)
    : dtype_{dtype},
      shape_{shape},
      strides_{shape},
      start_{guard_bytes + (layout == Layout::unaligned ? size_of(dtype) : 0)} {
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides_[axis] = stride;
    stride = stride_over(stride * shape[axis], layout);
  }
  bytes_.assign(start_ + static_cast<std::size_t>(stride) * size_of(dtype) + guard_bytes, poison);
}

template <class Visit>
void GuardedTensor::for_each_row(const Visit& visit) const {
  if (shape_.elements() == 0) return;
  constexpr std::size_t batch = 1024;
  const std::size_t rows = static_cast<std::size_t>(shape_.elements()) / width();
  parallel_for(ceil_div(rows, batch), [&](std::size_t part) {
    for (std::size_t row = part * batch; row < std::min((part + 1) * batch, rows); ++row) {
      std::int64_t offset = 0;
      auto rest = static_cast<std::int64_t>(row);
      for (int axis = shape_.rank() - 2; axis >= 0; --axis) {
        offset += rest % shape_[axis] * strides_[axis];
        rest /= shape_[axis];
      }
      visit(row * width(), start_ + static_cast<std::size_t>(offset) * size_of(dtype_));
    }
  });
}

void GuardedTensor::write(std::span<const double> values) {
  for_each_row([&](std::size_t first, std::size_t offset) {
    for (std::size_t i = 0; i < width(); ++i)
      ops::write_element(dtype_, values[first + i], &bytes_[offset + i * size_of(dtype_)]);
  });
}

std::vector<double> GuardedTensor::read() const {
  std::vector<double> values(static_cast<std::size_t>(shape_.elements()));
  for_each_row([&](std::size_t first, std::size_t offset) {
    for (std::size_t i = 0; i < width(); ++i)
      values[first + i] = ops::read_element(dtype_, &bytes_[offset + i * size_of(dtype_)]);
  });
  return values;
}

bool GuardedTensor::guards_intact() const {
  std::vector<std::byte> rest = bytes_;
  for_each_row([&](std::size_t /*first*/, std::size_t offset) {
    std::fill_n(&rest[offset], width() * size_of(dtype_), poison);
  });
  return std::ranges::all_of(rest, [](std::byte byte) { return byte == poison; });
}

}  // namespace kjit::registry
