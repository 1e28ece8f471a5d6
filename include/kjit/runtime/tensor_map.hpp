#pragma once

#include <array>

#include <kjit/core/tensor.hpp>
#include <kjit/runtime/context.hpp>

namespace kjit {

/// A CUtensorMap, for TMA on sm_90a and newer. A kernel takes it as a `const __grid_constant__` parameter.
struct KJIT_API TensorMap {
  struct Options {
    int swizzle = 0;       ///< The bytes that it spans: 0, 32, 64 or 128.
    int l2_promotion = 0;  ///< 0, 64, 128 or 256 bytes.
  };

  /// `box` is what one copy takes, in the order of the tensor's 1 to 5 axes. A copy's coordinates come in the
  /// opposite order, the innermost first. What lies outside the tensor reads as zeros.
  static TensorMap of(const Context& context, const ConstTensorView& tensor, const Dims& box,
                      Options options = {0, 0});

  alignas(64) std::array<std::byte, 128> bytes;
};

}  // namespace kjit
