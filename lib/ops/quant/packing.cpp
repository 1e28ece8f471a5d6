// Makes packed weights on the host.

#include "ops/quant/packing.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "ops/element.hpp"
#include "ops/problem.hpp"
#include "ops/quant/packed_state.hpp"
#include "ops/quant/rounded_rows.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit {
namespace {

using ops::LooseWeights;
using ops::PackedShape;

class HostMatrix {
 public:
  HostMatrix(std::string_view name, const ConstTensorView& view, const Dims& shape,
             std::initializer_list<DType> dtypes = {DType::bf16, DType::f16, DType::f32})
      : view_{view} {
    ops::TensorChecker{host_device, view.dtype}.require(name, view, shape);
    ops::require_dtype(name, view.dtype, dtypes);
  }

  double operator()(std::size_t index, int column) const {
    const auto row = static_cast<std::int64_t>(index);
    const auto size = static_cast<std::int64_t>(size_of(view_.dtype));
    return ops::read_element(
        view_.dtype, static_cast<const std::byte*>(view_.data) + (row * view_.strides[0] + column) * size);
  }

 private:
  ConstTensorView view_;
};

PackedShape shape_of(std::string_view name, const ConstTensorView& view, const WeightFormat& format) {
  const std::int64_t inputs = ops::TensorChecker::extent(name, view, 1);
  return PackedShape::of_rows(format, view.shape[0], inputs);
}

LooseWeights room_for(const PackedShape& shape) {
  const auto rows = static_cast<std::size_t>(shape.rows());
  return {std::vector<std::int8_t>(rows * shape.inputs), std::vector<float>(rows * shape.groups()),
          std::vector<std::int8_t>(shape.format.zero_points ? rows * shape.groups() : 0),
          std::vector<float>(shape.layout.own_scales_bytes() > 0 ? rows : 0, 1)};
}

std::int8_t stored_form(double number, ops::WeightType type) {
  return type == ops::WeightType::e4m3 ? std::bit_cast<std::int8_t>(e4m3{number})
                                       : static_cast<std::int8_t>(number);
}

PackedWeights pack(const PackedShape& shape, const LooseWeights& weights) {
  using detail::PackedState;
  PackedState state{shape};
  state.on_host[PackedState::scales] = shape.pack_scales(weights.scales, weights.row_scales);
  std::ranges::copy(std::as_bytes(std::span<const std::int8_t>{shape.pack_zeros(weights.zeros)}),
                    state.bytes(PackedState::zeros).begin());
  auto* all_words = static_cast<std::uint32_t*>(state.view(PackedState::words).data);
  const std::size_t stride = static_cast<std::size_t>(shape.blocks()) * device::block_inputs;
  parallel_for(shape.tiles(), [&](std::size_t tile) {
    std::vector<std::int8_t> integers(device::group_rows * stride);
    for (int place = 0; place < device::group_rows; ++place) {
      const std::int64_t row = shape.row_order().row_at(static_cast<int>(tile) * device::group_rows + place);
      if (row != device::RowOrder::padding)
        std::copy_n(&weights.integers[row * shape.inputs], shape.inputs, &integers[place * stride]);
    }
    for (int block = 0; block < shape.blocks(); ++block) {
      const std::int8_t* own = &integers[static_cast<std::size_t>(block) * device::block_inputs];
      std::uint32_t* words = all_words + shape.block_start(tile, block);
      for (int thread = 0; thread < device::group_threads; ++thread, words += shape.layout.thread_words())
        shape.layout.pack(words, thread, [&](int row, int input) { return own[row * stride + input]; });
    }
  });
  return std::move(state).finish();
}

/// A scale and a zero point.
class Grid {
 public:
  /// For weights from `lowest` to `highest`, which have zero between them.
  Grid(const PackedShape& shape, double lowest, double highest)
      : layout_{shape.layout}, most_{static_cast<double>(element_of(layout_.type).largest)} {
    const double exact =
        layout_.zero_points ? (highest - lowest) / (2 * most_ + 1) : std::max(highest, -lowest) / most_;
    scale = ops::round_to(shape.scale_dtype(), exact);
    if (layout_.zero_points && scale > 0) zero = std::min(std::nearbyint(-lowest / scale) - most_ - 1, most_);
  }

  void round(std::span<const float> weights, std::int8_t* stored) const {
    for (std::size_t first = 0; scale > 0 && first < weights.size(); first += 4) {
      std::array<float, 4> sizes{};
      std::ranges::transform(weights.subspan(first, 4), sizes.begin(),
                             [](float weight) { return std::abs(weight); });
      const unsigned kept = layout_.sparse ? device::largest_two(sizes.data()) : 0b1111;
      for (std::size_t i = first; i < first + 4; ++i) {
        const double exact = weights[i] / scale;
        const double nearest =
            !is_integer(layout_.type) ? exact : std::clamp(std::nearbyint(exact) + zero, -most_ - 1, most_);
        stored[i] = stored_form((kept >> i % 4 & 1U) != 0 ? nearest : 0, layout_.type);
      }
    }
  }

  double scale = 0;
  double zero = 0;

 private:
  device::WeightLayout layout_;
  double most_;
};

/// Gives the scale with the least error, of those near the one that just holds the largest weight.
float round_to_fp4(std::span<const float> weights, float largest, float row_scale, ops::WeightType type,
                   std::int8_t* codes) {
  const auto code_of = [&](float weight, float scale) {
    return scale > 0 ? device::fp4_code(weight / (scale * row_scale)) : 0;
  };
  std::pair best{HUGE_VAL, 0.0F};
  for (const double share : {1.0, 0.75, 0.9, 1.1, 1.25, 1.5}) {
    const float scale = ops::fp4_scale_of(ops::fp4_scale_byte(share * largest / 6 / row_scale, type), type);
    double error = 0;
    for (const float weight : weights) {
      const double off = weight - double{device::fp4_value(code_of(weight, scale))} * scale * row_scale;
      error += off * off;
    }
    if (error < best.first) best = {error, scale};
  }
  for (const float weight : weights) *codes++ = static_cast<std::int8_t>(code_of(weight, best.second));
  return best.second;
}

void require_integer(std::string_view name, std::size_t row, int column, double value,
                     const device::WeightLayout& layout) {
  if (std::isnan(value)) fail("{}: row {}, column {} is NaN", name, row, column);
  if (is_fp4(layout.type) && (value < 0 || value > 15))
    fail("{}: row {}, column {}: FP4's codes are 0 to 15, got {}", name, row, column, value);
  if (!is_integer(layout.type) || (value >= -layout.offset() && value < layout.offset())) return;
  fail("{}: row {}, column {}: {} bits hold {} to {}, got {}", name, row, column, layout.bits,
       -layout.offset(), layout.offset() - 1, value);
}

void read_integers(const PackedShape& shape, const HostMatrix& matrix, std::size_t row, std::int8_t* stored) {
  for (int column = 0, non_zeros = 0; column < shape.inputs; ++column) {
    const double value = matrix(row, column);
    require_integer("integers", row, column, value, shape.layout);
    non_zeros = (column % 4 == 0 ? 0 : non_zeros) + (value != 0 ? 1 : 0);
    if (shape.layout.sparse && non_zeros > 2)
      fail("integers: row {}, column {}: a third non-zero among four breaks 2:4", row, column);
    stored[column] = stored_form(value, shape.layout.type);
  }
}

float read_scale(const PackedShape& shape, const HostMatrix& matrix, std::size_t row, int group) {
  const double scale = matrix(row, group);
  const auto blame = [&](std::string_view why, DType dtype) {
    fail("scales: row {}, column {}: {} {} {}", row, group, scale, why, to_string(dtype));
  };
  if (const ops::WeightType type = shape.layout.type; is_fp4(type)) {
    if (scale >= 0 && ops::fp4_scale_of(ops::fp4_scale_byte(scale, type), type) == scale)
      return static_cast<float>(scale);
    fail("scales: row {}, column {}: expected {}, got {}", row, group, ops::fp4_scales_in_words(type), scale);
  }
  const double most = !is_integer(shape.layout.type)
                          ? element_of(shape.layout.type).largest
                          : shape.layout.offset() * (shape.layout.zero_points ? 2 : 1);
  if (!std::isfinite(ops::round_to(shape.format.dtype, scale * most)))
    blame("gives weights that are not finite in", shape.format.dtype);
  if (ops::round_to(shape.scale_dtype(), scale) != scale)
    blame("would change; round the scales to", shape.scale_dtype());
  if (scale != matrix(row - row % shape.layout.rows_to_a_scale(), group))
    fail("scales: row {}, column {}: each 16 rows of FP8 must share their scales", row, group);
  return static_cast<float>(scale);
}

void read_row_scales(const ConstTensorView& given, std::vector<float>& scales) {
  const HostMatrix scale_at{"row_scales", given, {scales.size()}};
  for (std::size_t row = 0; row < scales.size(); ++row) {
    scales[row] = static_cast<float>(scale_at(row, 0));
    if (!std::isfinite(scales[row])) fail("row_scales: row {} is not finite", row);
  }
}

}  // namespace

LooseWeights ops::round_to_nearest(const PackedShape& shape, const ConstTensorView& weight, float largest) {
  const HostMatrix matrix{"weight", weight, {shape.rows(), shape.inputs}};
  const std::size_t width = shape.inputs;
  const std::size_t group_size = shape.format.group_size == 0 ? width : shape.format.group_size;
  const std::size_t sharing = shape.layout.rows_to_a_scale();
  LooseWeights rounded = room_for(shape);
  parallel_for(ceil_div<std::size_t>(shape.rows(), sharing), [&](std::size_t strip) {
    const std::size_t top = strip * sharing;
    const std::size_t rows = std::min(sharing, shape.rows() - top);
    std::vector<float> values(rows * width);
    for (std::size_t i = 0; i < rows; ++i) {
      for (int column = 0; column < shape.inputs; ++column) {
        const float value = values[i * width + column] = static_cast<float>(matrix(top + i, column));
        if (std::abs(value) <= shape.largest_weight()) continue;
        fail("weight: row {}, column {}: expected a magnitude of at most {} for {}, got {}", top + i, column,
             shape.largest_weight(), to_string(shape.scale_dtype()), value);
      }
    }
    float row_scale = 1;
    if (!rounded.row_scales.empty()) {
      const float own = std::max(std::ranges::max(values), -std::ranges::min(values));
      row_scale = rounded.row_scales[top] = row_scale_for(std::max(largest, own));
    }
    for (std::size_t first = 0; first < width; first += group_size) {
      const auto group = [&](std::size_t i) {
        return std::span{values}.subspan(i * width + first, std::min(group_size, width - first));
      };
      float lowest = 0;
      float highest = 0;
      for (std::size_t i = 0; i < rows; ++i) {
        lowest = std::min(lowest, std::ranges::min(group(i)));
        highest = std::max(highest, std::ranges::max(group(i)));
      }
      if (shape.format.fp4) {
        rounded.scales[top * shape.groups() + first / group_size] =
            round_to_fp4(group(0), std::max(highest, -lowest), row_scale, shape.layout.type,
                         &rounded.integers[top * width + first]);
        continue;
      }
      const Grid grid{shape, lowest, highest};
      for (std::size_t i = 0; i < rows; ++i) {
        const std::size_t index = (top + i) * shape.groups() + first / group_size;
        grid.round(group(i), &rounded.integers[(top + i) * width + first]);
        rounded.scales[index] = static_cast<float>(grid.scale);
        if (shape.format.zero_points) rounded.zeros[index] = static_cast<std::int8_t>(grid.zero);
      }
    }
  });
  return rounded;
}

PackedWeights PackedWeights::from_floats(const ConstTensorView& weight, const WeightFormat& format) {
  const PackedShape shape = shape_of("weight", weight, format);
  return pack(shape, ops::round_to_nearest(shape, weight));
}

PackedWeights PackedWeights::from_integers(const ConstTensorView& integers, const ConstTensorView& scales,
                                           const WeightFormat& format, const ConstTensorView& zeros,
                                           const ConstTensorView& row_scales) {
  const PackedShape shape = shape_of("integers", integers, format);
  const auto whole = {DType::i8, DType::u8, DType::i32, DType::i64};
  const auto fp8 = {DType::e4m3};
  const HostMatrix integer_at{"integers", integers, {shape.rows(), shape.inputs}, format.fp8 ? fp8 : whole};
  const HostMatrix scale_at{
      "scales", scales, {shape.rows(), shape.groups()}, {DType::bf16, DType::f16, DType::f32, DType::e4m3}};
  std::optional<HostMatrix> zero_at;
  if (format.zero_points) {
    zero_at.emplace("zeros", zeros, scales.shape, whole);
  } else {
    ops::TensorChecker::forbid("zeros", zeros, "the format's zero_points is false");
  }
  LooseWeights weights = room_for(shape);
  if (weights.row_scales.empty())
    ops::TensorChecker::forbid("row_scales", row_scales, "the format is not NVFP4");
  if (row_scales) read_row_scales(row_scales, weights.row_scales);
  parallel_for(shape.rows(), [&](std::size_t row) {
    read_integers(shape, integer_at, row, &weights.integers[row * shape.inputs]);
    for (int group = 0; group < shape.groups(); ++group) {
      weights.scales[row * shape.groups() + group] = read_scale(shape, scale_at, row, group);
      if (!zero_at) continue;
      require_integer("zeros", row, group, (*zero_at)(row, group), shape.layout);
      weights.zeros[row * shape.groups() + group] = static_cast<std::int8_t>((*zero_at)(row, group));
    }
  });
  return pack(shape, weights);
}

}  // namespace kjit
