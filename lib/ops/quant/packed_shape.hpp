// The sizes of packed weights, and a walk through them.
#pragma once

#include <bit>
#include <span>

#include <kjit/jit/config.hpp>
#include <kjit/ops/packed_weights.hpp>

#include "core/math.hpp"
#include "kernels_src/quant/layout.h"

namespace kjit::ops {

WeightFormat format_of(const QuantLinearSpec& spec);

using device::ScaleKind;
using device::WeightType;

// The public structs spell an element type as `bits`, `fp8` and `fp4`. Only these two know that.

/// Throws if there is no such type.
WeightType type_of(int bits, bool fp8, bool fp4, int group_size);
WeightType type_of(const auto& format) {
  return type_of(format.bits, format.fp8, format.fp4, format.group_size);
}

void set_type(auto& format, WeightType type) {
  format.bits = element_of(type).bits;
  format.fp8 = type == WeightType::e4m3;
  format.fp4 = is_fp4(type);
  if (format.fp4) format.group_size = element_of(type).group_size;
}

inline ScaleKind scales_of(const WeightFormat& format) {
  return scale_kind(type_of(format), format.group_size);
}

/// An element's value, from the byte that holds it.
inline double number_of(std::int8_t stored, WeightType type) {
  if (is_fp4(type)) return device::fp4_value(stored);
  return is_integer(type) ? static_cast<float>(stored) : float{std::bit_cast<e4m3>(stored)};
}

/// Row by row, as PackedWeights unpacks them.
struct LooseWeights {
  std::vector<std::int8_t> integers;
  std::vector<float> scales;
  std::vector<std::int8_t> zeros;
  std::vector<float> row_scales;  // of NVFP4
};

// Between a group's scale in FP4, and its byte. That is the nearest, within the range that kernels take.
float fp4_scale_of(std::uint8_t byte, WeightType type);
std::uint8_t fp4_scale_byte(double scale, WeightType type);
constexpr const char* fp4_scales_in_words(WeightType type) {
  return type == WeightType::nvfp4 ? "a value of e4m3 that is not negative" : "a power of two up to 512";
}

/// Of NVFP4's rows, for weights of up to this magnitude. With a power of two they stay exact in bf16.
float row_scale_for(float largest);

struct PackedShape {
  /// Throws unless these make a layer. With a gate, it has two rows for each output.
  PackedShape(const WeightFormat& weight_format, std::int64_t output_count, std::int64_t input_count);
  explicit PackedShape(const QuantLinearSpec& spec)
      : PackedShape{format_of(spec), spec.out_features, spec.in_features} {}

  /// From a matrix's own extents.
  static PackedShape of_rows(const WeightFormat& format, std::int64_t rows, std::int64_t inputs);

  device::RowOrder row_order() const { return {outputs, format.gated}; }
  int rows() const { return row_order().rows(); }
  int tiles() const { return ceil_div<int>(rows(), device::group_rows); }
  int blocks() const { return ceil_div<int>(inputs, device::block_inputs); }
  int groups() const { return layout.groups(inputs); }
  DType scale_dtype() const { return format.fp4 ? DType::u8 : format.scale_dtype.value_or(format.dtype); }
  int tile_scale_bytes() const { return layout.own_scales_offset(inputs) + layout.own_scales_bytes(); }

  Dims weight() const { return {tiles(), blocks() * layout.block_words()}; }
  Dims scales() const { return {tiles(), tile_scale_bytes() / size_of(scale_dtype())}; }
  Dims zeros() const { return {tiles(), layout.zero_points ? groups() * device::group_rows : 0}; }

  std::size_t block_start(std::size_t tile, int block) const {
    return (tile * blocks() + block) * layout.block_words();
  }

  /// In the zero points, and, over the rows to a scale, in the scales.
  std::size_t place_of(int row, int group) const {
    const auto place = static_cast<std::size_t>(row_order().place_of(row));
    return (place / device::group_rows * groups() + group) * device::group_rows + place % device::group_rows;
  }

  /// The largest magnitude that a weight to be rounded may have. It leaves the dtypes some room.
  float largest_weight() const {
    if (layout.type == WeightType::mxfp4) return 6 * device::largest_mxfp4_scale;
    return format.dtype == DType::f16 || scale_dtype() == DType::f16 ? 0x1p15F : 0x1p126F;
  }

  /// [rows, inputs]
  std::vector<std::int8_t> integers_of(std::span<const std::uint32_t> words) const;

  /// From [rows, groups] to the op's arguments.
  std::vector<std::byte> pack_scales(std::span<const float> all,
                                     std::span<const float> row_scales = {}) const;
  std::vector<std::int8_t> pack_zeros(std::span<const std::int8_t> row_zeros) const;

  /// With no integers or zero points.
  LooseWeights unpack_scales(std::span<const std::byte> packed) const;

  QuantLinearSpec spec() const;

  /// For `layout_of`.
  void configure(Config& config) const;

  WeightFormat format;
  device::WeightLayout layout;
  int outputs;
  int inputs;

 private:
  // In bytes.
  std::size_t scale_offset(int row, int group) const;
  std::size_t row_scale_offset(int row) const;
};

void weight_format_fields(auto& format, auto& visit) {
  visit("bits", format.bits, "4, 6 or 8, signed");
  visit("sparsity", format.sparsity, "none, or 2:4 for pruned weights");
  visit("group_size", format.group_size,
        "inputs to a scale: 32, 64, 128, or 0 for a whole row; for FP4, 16 or 32");
}

}  // namespace kjit::ops
