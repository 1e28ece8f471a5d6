#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <kjit/core/tensor.hpp>

namespace kjit::registry {

enum class Layout {
  dense,
  padded,    // gaps between rows, which all start on 16 bytes
  unaligned  // gaps between rows, which start anywhere
};

/// The host's image of a tensor between guard bands. Bands, gaps and unwritten elements have all bits set,
/// which is NaN in every floating-point type.
class GuardedTensor {
 public:
  static constexpr std::byte poison{0xff};

  GuardedTensor(DType dtype, const Dims& shape, Layout layout);

  std::span<std::byte> bytes() { return bytes_; }
  std::span<const std::byte> bytes() const { return bytes_; }

  /// The tensor within a copy of `bytes()` that starts at `base`.
  TensorView view(std::byte* base, int device) const {
    return {base + start_, dtype_, device, shape_, strides_};
  }

  /// In row-major order.
  void write(std::span<const double> values);
  std::vector<double> read() const;

  bool guards_intact() const;

 private:
  /// Calls `visit(first_element, byte_offset)` for each row.
  template <class Visit>
  void for_each_row(const Visit& visit) const;

  std::size_t width() const { return static_cast<std::size_t>(shape_[shape_.rank() - 1]); }

  DType dtype_;
  Dims shape_;
  Dims strides_;
  std::size_t start_;
  std::vector<std::byte> bytes_;
};

}  // namespace kjit::registry
