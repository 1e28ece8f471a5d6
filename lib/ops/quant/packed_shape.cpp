#include "ops/quant/packed_shape.hpp"

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "ops/element.hpp"
#include "ops/matrix/product.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {
namespace {

int checked_count(std::string_view field, std::int64_t count, int least) {
  if (count < least || count > max_features)
    fail("{}: expected {} to {}, got {}", field, least, max_features, count);
  return static_cast<int>(count);
}

void require_fp8_format(const WeightFormat& format, int outputs) {
  if (format.sparsity != Sparsity::none || format.zero_points)
    fail("fp8: it needs 8 bits, a sparsity of none, and no zero points");
  if (format.group_size == 0) return;
  if (format.group_size != 128) fail("group_size: FP8 takes 128 or 0, got {}", format.group_size);
  require_dtype("scale_dtype", format.scale_dtype.value_or(DType::f32), {DType::f32});
  if (format.gated) require_multiple("out_features", outputs, device::strip_rows);
}

}  // namespace

WeightType type_of(int bits, bool fp8) {
  const WeightType type = device::weight_type(bits, !fp8);
  if (type == WeightType::count && fp8) fail("fp8: it needs 8 bits, a sparsity of none, and no zero points");
  if (type == WeightType::count) fail("bits: expected 4, 6 or 8, got {}", bits);
  return type;
}

WeightFormat format_of(const QuantLinearSpec& spec) {
  return {spec.dtype,       spec.bits, spec.sparsity,    spec.group_size,
          spec.zero_points, spec.fp8,  spec.scale_dtype, is_gated(spec)};
}

PackedShape::PackedShape(const WeightFormat& weight_format, std::int64_t output_count,
                         std::int64_t input_count)
    : format{weight_format},
      layout{type_of(format), format.sparsity == Sparsity::two_of_four, format.group_size,
             format.zero_points},
      outputs{checked_count("out_features", output_count, 1)},
      inputs{checked_count("in_features", input_count, 32)} {
  require_multiple("in_features", inputs, 32);
  require_dtype("dtype", format.dtype, {DType::bf16, DType::f16});
  if (const int size = format.group_size; size != 0 && size != 32 && size != 64 && size != 128)
    fail("group_size: expected 32, 64, 128 or 0, got {}", size);
  if (format.zero_points && layout.sparse) fail("zero_points: they need a sparsity of none");
  if (layout.type == WeightType::e4m3) require_fp8_format(format, outputs);
  if (layout.scales() == ScaleKind::block) format.scale_dtype = DType::f32;
  if (format.scale_dtype == format.dtype) format.scale_dtype.reset();
  require_dtype("scale_dtype", scale_dtype());
  layout.scale_bytes = static_cast<int>(size_of(scale_dtype()));
}

PackedShape PackedShape::of_rows(const WeightFormat& format, std::int64_t rows, std::int64_t inputs) {
  if (format.gated && rows % 2 != 0) fail("gated weights have an even count of rows, got {}", rows);
  return {format, format.gated ? rows / 2 : rows, inputs};
}

std::vector<std::int8_t> PackedShape::integers_of(std::span<const std::uint32_t> words) const {
  std::vector<std::int8_t> integers(static_cast<std::size_t>(rows()) * inputs);
  parallel_for(rows(), [&](std::size_t row) {
    const int place = row_order().place_of(static_cast<int>(row));
    for (int block = 0; block < blocks(); ++block) {
      const std::uint32_t* own = &words[block_start(place / device::group_rows, block)];
      for (int stored = 0; stored < layout.stored_columns(); ++stored) {
        const auto [column, value] = layout.entry(own, place % device::group_rows, stored);
        const int input = block * device::block_inputs + column;
        if (input < inputs) integers[row * inputs + input] = static_cast<std::int8_t>(value);
      }
    }
  });
  return integers;
}

std::vector<std::byte> PackedShape::pack_scales(std::span<const float> row_scales) const {
  std::vector<std::byte> packed(scales().elements() * layout.scale_bytes);
  const int sharing = layout.rows_to_a_scale();
  parallel_for(tiles(), [&](std::size_t tile) {
    for (int place = 0; place < device::group_rows; place += sharing) {
      const int row = row_order().row_at(static_cast<int>(tile) * device::group_rows + place);
      const std::size_t first = static_cast<std::size_t>(row) * groups();
      for (int group = 0;
           row != device::RowOrder::padding && first + group < row_scales.size() && group < groups(); ++group)
        write_element(scale_dtype(), row_scales[first + group],
                      &packed[place_of(row, group) / sharing * layout.scale_bytes]);
    }
  });
  return packed;
}

std::vector<std::int8_t> PackedShape::pack_zeros(std::span<const std::int8_t> row_zeros) const {
  std::vector<std::int8_t> packed(zeros().elements());
  parallel_for(row_zeros.size() / groups(), [&](std::size_t row) {
    for (int group = 0; group < groups(); ++group)
      packed[place_of(static_cast<int>(row), group)] = row_zeros[row * groups() + group];
  });
  return packed;
}

QuantLinearSpec PackedShape::spec() const {
  return {.dtype = format.dtype,
          .in_features = inputs,
          .out_features = outputs,
          .bits = format.bits,
          .sparsity = format.sparsity,
          .group_size = format.group_size,
          .swiglu = format.gated,
          .zero_points = format.zero_points,
          .fp8 = format.fp8,
          .scale_dtype = format.scale_dtype};
}

void PackedShape::configure(Config& config) const {
  config.set("bits", layout.bits)
      .set("sparse", layout.sparse)
      .set("group_size", layout.group_size)
      .set("weight_type", static_cast<int>(layout.type))
      .set("zero_points", layout.zero_points)
      .set("Scale", scale_dtype());
}

}  // namespace kjit::ops
