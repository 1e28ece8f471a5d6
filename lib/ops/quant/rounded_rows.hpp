// Activations that are rounded to bytes, and their scales.
#pragma once

#include <algorithm>
#include <span>

#include "core/math.hpp"
#include "kernels_src/quant/quant_linear_params.h"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

inline constexpr double largest_e4m3 = 448;

struct RoundedRows {
  /// TMA takes a tile's scales in one piece, of whole 16 bytes.
  Dims scales() const { return {group_size == 0 ? 1 : ceil_div(width, group_size), round_up(rows, 4)}; }

  /// Calls `visit(group, its index in the scales)`.
  template <class T, class Visit>
  void for_each_group(std::span<T> values, const Visit& visit) const {
    const int size = group_size == 0 ? width : group_size;
    for (std::int64_t row = 0; row < rows; ++row) {
      for (int first = 0; first < width; first += size)
        visit(values.subspan(row * width + first, std::min(size, width - first)),
              first / size * scales()[1] + row);
    }
  }

  std::int64_t rows;
  int width;
  int group_size;
};

void require_row_scales(TensorChecker check, std::string_view name, const auto& scales,
                        const RoundedRows& shape) {
  check.require(name, scales, shape.scales(), DType::f32);
  check.require_aligned(name);
}

}  // namespace kjit::ops
