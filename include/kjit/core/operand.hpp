#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <kjit/core/tensor.hpp>

namespace kjit {

/// A tensor of a test or a timing.
struct Operand {
  /// Makes an input's element from its row-major index and a standard normal deviate.
  using Generator = std::function<double(std::int64_t index, double noise)>;

  /// Of normal values.
  static Operand input(std::string name, DType dtype, const Dims& shape) {
    return {std::move(name), dtype, shape, [](std::int64_t /*index*/, double noise) { return noise; }};
  }

  static Operand output(std::string name, DType dtype, const Dims& shape) {
    return {std::move(name), dtype, shape};
  }

  std::string name;
  DType dtype;
  Dims shape;
  Generator generate{};  ///< Empty for an output.
  bool updated = false;  ///< An input that is an output too.
  bool dense = false;    ///< It never has gaps between its rows.
};

/// Tensors on the host: their elements in row-major order, by name.
using Values = std::map<std::string, std::vector<double>>;

}  // namespace kjit
