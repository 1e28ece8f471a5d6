// Makes packed weights on the host.

#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "ops/element.hpp"
#include "ops/problem.hpp"
#include "ops/quant/packed_state.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit {
namespace {

using ops::PackedShape;

class HostMatrix {
 public:
  HostMatrix(std::string_view name, const ConstTensorView& view, const Dims& shape,
             std::initializer_list<DType> dtypes = {DType::bf16, DType::f16, DType::f32})
      : view_{view} {
    ops::TensorChecker{host_device, view.dtype}.require(name, view, shape);
    ops::require_dtype(name, view.dtype, dtypes);
  }

  double operator()(std::int64_t row, int column) const {
    const auto size = static_cast<std::int64_t>(size_of(view_.dtype));
    return ops::read_element(
        view_.dtype, static_cast<const std::byte*>(view_.data) + (row * view_.strides[0] + column) * size);
  }

 private:
  ConstTensorView view_;
};

PackedShape shape_of(std::string_view name, const ConstTensorView& view, const WeightFormat& format) {
  const std::int64_t inputs = ops::TensorChecker::extent(name, view, 1);
  return {format, view.shape[0], inputs};
}

/// Calls `fill_row(row, its integers, its scales)` for each row, and packs a tile of them at a time. If rows
/// throw, the first does.
template <class FillRow>
PackedWeights pack(const PackedShape& shape, const FillRow& fill_row) {
  auto state = detail::PackedState::on_host(shape);
  const std::size_t stride = static_cast<std::size_t>(shape.blocks()) * device::block_inputs;
  const auto pack_tile = [&](std::size_t tile) {
    std::vector<std::int8_t> integers(device::group_rows * stride);
    std::vector<double> scales(shape.groups());
    const auto first = static_cast<int>(tile) * device::group_rows;
    for (int row = first; row < std::min(first + device::group_rows, shape.outputs); ++row) {
      fill_row(row, &integers[(row - first) * stride], scales.data());
      for (int group = 0; group < shape.groups(); ++group) {
        ops::write_element(shape.format.dtype, scales[group],
                           reinterpret_cast<std::byte*>(&state.scales[shape.scale_index(row, group)]));
      }
    }
    for (int block = 0; block < shape.blocks(); ++block) {
      const std::int8_t* own = &integers[static_cast<std::size_t>(block) * device::block_inputs];
      std::uint32_t* words = &state.words[shape.block_start(tile, block)];
      for (int thread = 0; thread < device::group_threads; ++thread, words += shape.layout.thread_words())
        shape.layout.pack(words, thread, [&](int row, int input) { return own[row * stride + input]; });
    }
  };
  parallel_for(shape.tiles(), pack_tile);
  return std::move(state).finish();
}

/// Gives the group's scale.
double round_group(const PackedShape& shape, std::span<const float> weights, std::int8_t* integers) {
  const int most = shape.layout.offset() - 1;
  double largest = 0;
  for (const float weight : weights) largest = std::max<double>(largest, std::abs(weight));
  const double scale = ops::round_to(shape.format.dtype, largest / most);
  for (std::size_t first = 0; scale > 0 && first < weights.size(); first += 4) {
    std::array<float, 4> sizes{};
    std::ranges::transform(weights.subspan(first, 4), sizes.begin(),
                           [](float weight) { return std::abs(weight); });
    const unsigned kept = shape.layout.sparse ? device::largest_two(sizes.data()) : 0b1111;
    for (std::size_t i = first; i < first + 4; ++i) {
      const double nearest = std::clamp<double>(std::nearbyint(weights[i] / scale), -most - 1, most);
      integers[i] = static_cast<std::int8_t>((kept >> i % 4 & 1U) != 0 ? nearest : 0);
    }
  }
  return scale;
}

}  // namespace

PackedWeights PackedWeights::from_floats(const ConstTensorView& weight) {
  return from_floats(weight, ops::unchosen_format());
}

PackedWeights PackedWeights::from_floats(const ConstTensorView& weight, const WeightFormat& format) {
  const PackedShape shape = shape_of("weight", weight, format);
  const HostMatrix matrix{"weight", weight, {shape.outputs, shape.inputs}};
  const int group_size = format.group_size == 0 ? shape.inputs : format.group_size;
  return pack(shape, [&](int row, std::int8_t* integers, double* scales) {
    std::vector<float> values(shape.inputs);
    for (int column = 0; column < shape.inputs; ++column) {
      values[column] = static_cast<float>(matrix(row, column));
      if (std::abs(values[column]) <= shape.largest_weight()) continue;
      fail("weight: row {}, column {}: expected a magnitude of at most {} for {}, got {}", row, column,
           shape.largest_weight(), to_string(format.dtype), values[column]);
    }
    for (int first = 0; first < shape.inputs; first += group_size) {
      const auto group = std::span{values}.subspan(first, std::min(group_size, shape.inputs - first));
      scales[first / group_size] = round_group(shape, group, integers + first);
    }
  });
}

PackedWeights PackedWeights::from_integers(const ConstTensorView& integers, const ConstTensorView& scales,
                                           const WeightFormat& format) {
  const PackedShape shape = shape_of("integers", integers, format);
  const HostMatrix integer_at{
      "integers", integers, {shape.outputs, shape.inputs}, {DType::i8, DType::i32, DType::i64}};
  const HostMatrix scale_at{"scales", scales, {shape.outputs, shape.groups()}};
  const int limit = shape.layout.offset();
  return pack(shape, [&](int row, std::int8_t* own_integers, double* own_scales) {
    for (int column = 0, non_zeros = 0; column < shape.inputs; ++column) {
      const double value = integer_at(row, column);
      if (value < -limit || value >= limit) {
        fail("integers: row {}, column {}: {} bits hold {} to {}, got {}", row, column, format.bits, -limit,
             limit - 1, value);
      }
      non_zeros = (column % 4 == 0 ? 0 : non_zeros) + (value != 0 ? 1 : 0);
      if (shape.layout.sparse && non_zeros > 2)
        fail("integers: row {}, column {}: a third non-zero among four breaks 2:4", row, column);
      own_integers[column] = static_cast<std::int8_t>(value);
    }
    for (int group = 0; group < shape.groups(); ++group) {
      const double scale = own_scales[group] = scale_at(row, group);
      const auto blame = [&](std::string_view why) {
        fail("scales: row {}, column {}: {} {} {}", row, group, scale, why, to_string(format.dtype));
      };
      if (!std::isfinite(ops::round_to(format.dtype, scale * limit)))
        blame("gives weights that are not finite in");
      if (ops::round_to(format.dtype, scale) != scale) blame("would change; round the scales to");
    }
  });
}

}  // namespace kjit
