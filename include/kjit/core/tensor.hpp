#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <span>
#include <string>

#include <kjit/core/dtype.hpp>
#include <kjit/core/export.hpp>

namespace kjit {

/// A shape, or strides in elements.
class KJIT_API Dims {
 public:
  static constexpr int max_rank = 6;

  constexpr Dims() = default;

  template <std::integral... Values>
  constexpr Dims(Values... values) : values_{static_cast<std::int64_t>(values)...}, rank_{sizeof...(Values)} {
    static_assert(sizeof...(Values) <= max_rank);
  }

  explicit Dims(std::span<const std::int64_t> values);

  constexpr int rank() const noexcept { return rank_; }
  constexpr std::int64_t operator[](int axis) const noexcept { return begin()[axis]; }
  constexpr std::int64_t& operator[](int axis) noexcept { return values_[static_cast<std::size_t>(axis)]; }
  constexpr const std::int64_t* begin() const noexcept { return values_.data(); }
  constexpr const std::int64_t* end() const noexcept { return values_.data() + rank_; }

  /// The element count of this shape. Throws on a negative extent or overflow.
  std::int64_t elements() const;

  /// Row-major strides for this shape.
  constexpr Dims dense_strides() const noexcept {
    Dims strides = *this;
    std::uint64_t stride = 1;  // unsigned, so that an absurd shape wraps here and is refused where it is used
    for (int axis = rank_ - 1; axis >= 0; --axis) {
      strides[axis] = static_cast<std::int64_t>(stride);
      stride *= static_cast<std::uint64_t>((*this)[axis]);
    }
    return strides;
  }

  bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, max_rank> values_{};
  int rank_ = 0;
};

KJIT_API std::string to_string(const Dims& dims);

/// The `device` of a view of host memory.
inline constexpr int host_device = -1;

/// A non-owning, strided view. A default one stands for an optional argument that was left out.
template <class Void>
struct KJIT_API BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  int device = 0;
  Dims shape{};
  Dims strides = shape.dense_strides();

  explicit operator bool() const noexcept { return data != nullptr || shape.rank() > 0; }

  /// Whether its elements lie in row-major order, with no gaps.
  bool is_dense() const noexcept {
    const Dims dense = shape.dense_strides();
    bool in_order = true;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == 0) return true;
      in_order = in_order && (shape[axis] == 1 || strides[axis] == dense[axis]);
    }
    return in_order;
  }

  /// Indices [begin, end) of one axis.
  BasicTensorView slice(int axis, std::int64_t begin, std::int64_t end) const;

  /// Two axes swapped.
  BasicTensorView transpose(int first, int second) const;

  /// The same elements under another shape. Throws if that would take a copy.
  BasicTensorView reshape(const Dims& new_shape) const;

  template <class Const>
  operator BasicTensorView<Const>() const noexcept requires(std::same_as<Const, const void>) {
    return {data, dtype, device, shape, strides};
  }
};

using TensorView = BasicTensorView<void>;
using ConstTensorView = BasicTensorView<const void>;

}  // namespace kjit
