// The sizes of packed weights, and a walk through them.
#pragma once

#include <span>

#include <kjit/ops/packed_weights.hpp>

#include "core/math.hpp"
#include "kernels_src/quant/layout.h"

namespace kjit::ops {

struct PackedShape {
  /// Throws unless these make a layer.
  PackedShape(const WeightFormat& weight_format, std::int64_t output_count, std::int64_t input_count);
  explicit PackedShape(const QuantLinearSpec& spec)
      : PackedShape{
            {spec.dtype, spec.bits, spec.sparsity, spec.group_size}, spec.out_features, spec.in_features} {}

  int tiles() const { return ceil_div<int>(outputs, device::group_rows); }
  int blocks() const { return ceil_div<int>(inputs, device::block_inputs); }
  int groups() const { return layout.groups(inputs); }

  Dims weight() const { return {tiles(), blocks() * layout.block_words()}; }
  Dims scales() const { return {tiles(), groups() * device::group_rows}; }

  std::size_t block_start(std::size_t tile, int block) const {
    return (tile * blocks() + block) * layout.block_words();
  }
  std::size_t scale_index(std::size_t row, int group) const {
    return (row / device::group_rows * groups() + group) * device::group_rows + row % device::group_rows;
  }

  /// The largest magnitude that a weight to be rounded may have. It leaves the dtype some room.
  float largest_weight() const { return format.dtype == DType::f16 ? 0x1p15F : 0x1p126F; }

  /// [outputs, inputs]
  std::vector<std::int8_t> integers_of(std::span<const std::uint32_t> words) const;

  WeightFormat format;
  device::WeightLayout layout;
  int outputs;
  int inputs;
};

void weight_format_fields(auto& format, auto& visit) {
  visit("bits", format.bits, "4, 6 or 8, signed");
  visit("sparsity", format.sparsity, "2:4 or none");
  visit("group_size", format.group_size, "inputs to a scale: 32, 64, 128, or 0 for a whole row");
}

/// The default, with a warning that it prunes.
WeightFormat unchosen_format();

}  // namespace kjit::ops
