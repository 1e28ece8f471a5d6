#include "ops/quant/packed_shape.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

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

void require_fp4_format(const WeightFormat& format) {
  if (format.sparsity != Sparsity::none || format.zero_points || format.scale_dtype)
    fail("fp4: it needs a sparsity of none, no zero points and no scale_dtype");
  if (format.dtype != DType::bf16) fail("dtype: FP4 takes bf16, got {}", to_string(format.dtype));
}

}  // namespace

float fp4_scale_of(std::uint8_t byte, WeightType type) {
  return type == WeightType::nvfp4 ? float{std::bit_cast<e4m3>(byte)} : std::ldexp(1.0F, byte - 127);
}

std::uint8_t fp4_scale_byte(double scale, WeightType type) {
  if (type == WeightType::nvfp4)
    return std::bit_cast<std::uint8_t>(e4m3{std::clamp(scale, 0.0, 448.0)}) & 0x7fU;
  return static_cast<std::uint8_t>(
      127 +
      std::ilogb(std::numbers::sqrt2 * std::clamp<double>(scale, 0x1p-127, device::largest_mxfp4_scale)));
}

float row_scale_for(float largest) {
  // A group's scale then has room to grow by three quarters.
  return std::exp2(std::ceil(std::log2(std::max(largest / (6 * 256), 0x1p-100F))));
}

WeightType type_of(int bits, bool fp8, bool fp4, int group_size) {
  const WeightType type = device::weight_type(bits, !fp8 && !fp4, fp4 ? group_size : 0);
  if (fp4 && (fp8 || !is_fp4(type)))
    fail("fp4: it needs 4 bits, no fp8, and a group_size of 16 for NVFP4 or 32 for MXFP4");
  if (type == WeightType::count && fp8) fail("fp8: it needs 8 bits, a sparsity of none, and no zero points");
  if (type == WeightType::count) fail("bits: expected 4, 6 or 8, got {}", bits);
  return type;
}

WeightFormat format_of(const QuantLinearSpec& spec) {
  return {spec.dtype, spec.bits,        spec.sparsity,  spec.group_size, spec.zero_points,
          spec.fp8,   spec.scale_dtype, is_gated(spec), spec.fp4};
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
  if (const int size = format.group_size; !format.fp4 && size != 0 && size != 32 && size != 64 && size != 128)
    fail("group_size: expected 32, 64, 128 or 0, got {}", size);
  if (format.zero_points && layout.sparse) fail("zero_points: they need a sparsity of none");
  if (layout.type == WeightType::e4m3) require_fp8_format(format, outputs);
  if (format.fp4) {
    require_fp4_format(format);
    layout.scale_bytes = device::block_inputs / format.group_size;
    return;
  }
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

std::size_t PackedShape::scale_offset(int row, int group) const {
  if (!format.fp4) return place_of(row, group) / layout.rows_to_a_scale() * layout.scale_bytes;
  const std::size_t place = row_order().place_of(row);
  const std::size_t each = layout.scale_bytes;
  return place / device::group_rows * tile_scale_bytes() +
         (group / each * device::group_rows + place % device::group_rows) * each + group % each;
}

std::size_t PackedShape::row_scale_offset(int row) const {
  const std::size_t place = row_order().place_of(row);
  return place / device::group_rows * tile_scale_bytes() + layout.own_scales_offset(inputs) +
         place % device::group_rows * sizeof(float);
}

std::vector<std::byte> PackedShape::pack_scales(std::span<const float> all,
                                                std::span<const float> row_scales) const {
  std::vector<std::byte> packed(std::size_t{1} * tiles() * tile_scale_bytes());
  parallel_for(tiles(), [&](std::size_t tile) {
    for (int place = 0; place < device::group_rows; place += layout.rows_to_a_scale()) {
      const int row = row_order().row_at(static_cast<int>(tile) * device::group_rows + place);
      const std::size_t first = static_cast<std::size_t>(row) * groups();
      if (row == device::RowOrder::padding || first >= all.size()) continue;
      for (int group = 0; group < groups(); ++group) {
        const float scale = all[first + group];
        if (format.fp4) packed[scale_offset(row, group)] = std::byte{fp4_scale_byte(scale, layout.type)};
        if (!format.fp4) write_element(scale_dtype(), scale, &packed[scale_offset(row, group)]);
      }
      if (layout.own_scales_bytes() > 0)
        write_element(DType::f32, row_scales[row], &packed[row_scale_offset(row)]);
    }
  });
  return packed;
}

LooseWeights PackedShape::unpack_scales(std::span<const std::byte> packed) const {
  LooseWeights loose;
  const auto read = [](DType dtype, const std::byte& first) {
    return static_cast<float>(read_element(dtype, &first));
  };
  for (int row = 0; row < rows(); ++row) {
    for (int group = 0; group < groups(); ++group) {
      const std::byte& first = packed[scale_offset(row, group)];
      loose.scales.push_back(format.fp4 ? fp4_scale_of(std::to_integer<std::uint8_t>(first), layout.type)
                                        : read(scale_dtype(), first));
    }
    if (layout.own_scales_bytes() > 0)
      loose.row_scales.push_back(read(DType::f32, packed[row_scale_offset(row)]));
  }
  return loose;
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
          .scale_dtype = format.scale_dtype,
          .fp4 = format.fp4};
}

void PackedShape::configure(Config& config) const {
  config.set("bits", layout.bits)
      .set("sparse", layout.sparse)
      .set("group_size", layout.group_size)
      .set("weight_type", static_cast<int>(layout.type))
      .set("zero_points", layout.zero_points)
      .set("Scale", !format.fp4               ? scale_dtype()
                    : layout.scale_bytes == 4 ? DType::u32
                                              : DType::u16);
}

}  // namespace kjit::ops
