#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include <kjit/core/tensor.hpp>

#include "kernels_src/common/ragged.h"

namespace kjit::ops {

/// Validates one call's tensors and turns them into kernel parameters. Errors name the argument.
class TensorChecker {
 public:
  /// `dtype` is what tensors hold unless a check says otherwise.
  TensorChecker(int device, DType dtype) noexcept : device_{device}, dtype_{dtype} {}

  TensorChecker with_dtype(DType dtype) const noexcept { return {device_, dtype}; }

  /// Whether every row checked so far starts on 16 bytes.
  bool aligned() const noexcept { return address_bits_ % 16 == 0; }

  /// The length of an axis of a tensor that must be given.
  template <class Void>
  static std::int64_t extent(std::string_view name, const BasicTensorView<Void>& view, int axis) {
    if (axis >= view.shape.rank() || view.shape[axis] < 0) fail_extent(name, view, axis);
    return view.shape[axis];
  }

  /// The same, with a limit.
  static int count(std::string_view name, const ConstTensorView& view, int axis, int most);

  /// A tensor of exactly this shape, whose last axis is dense. An output must not overlap itself.
  template <class Void>
  Void* require(std::string_view name, const BasicTensorView<Void>& view, const Dims& shape, DType dtype) {
    check(name, view, shape, dtype);
    check_rows(name, view);
    if constexpr (!std::is_const_v<Void>) check_distinct(name, view);
    return view.data;
  }

  template <class Void>
  Void* require(std::string_view name, const BasicTensorView<Void>& view, const Dims& shape) {
    return require(name, view, shape, dtype_);
  }

  /// A tensor of any shape, in row-major order and with no gaps.
  void dense(std::string_view name, const ConstTensorView& view) const;

  /// [tokens, heads, dim] or [tokens, heads * dim].
  template <class Void>
  device::Rows<Void> heads(std::string_view name, const BasicTensorView<Void>& view, std::int64_t tokens,
                           int count, int dim) {
    const bool merged = view.shape.rank() == 2;
    require(name, view, merged ? Dims{tokens, std::int64_t{count} * dim} : Dims{tokens, count, dim});
    if (merged && count > 1) note_offset(dim);
    return {view.data, view.strides[0], merged ? dim : view.strides[1]};
  }

  /// A tensor of two or three axes.
  template <class Void>
  device::Rows<Void> rows(std::string_view name, const BasicTensorView<Void>& view, const Dims& shape) {
    return {require(name, view, shape), view.strides[0], view.strides[1]};
  }

  /// A tensor of two axes, whose `row(i, j)` is one element.
  template <class Void>
  device::Rows<Void> table(std::string_view name, const BasicTensorView<Void>& view, std::int64_t count,
                           std::int64_t width) {
    return {require(name, view, {count, width}), view.strides[0], 1};
  }

  // `rows` and `heads`, for rows that must start on 16 bytes.
  auto aligned_rows(std::string_view name, const auto& view, const Dims& shape) {
    const auto checked = rows(name, view, shape);
    require_aligned(name);
    return checked;
  }

  auto aligned_heads(std::string_view name, const auto& view, std::int64_t tokens, int count, int dim) {
    const auto checked = heads(name, view, tokens, count, dim);
    require_aligned(name);
    return checked;
  }

  /// A tensor of three axes before its rows, or of three axes alone.
  template <class Void>
  device::Cache<Void> cache(std::string_view name, const BasicTensorView<Void>& view, const Dims& shape,
                            DType dtype) {
    return {require(name, view, shape, dtype), view.strides[0], view.strides[1], view.strides[2]};
  }

  /// An optional output of [batch, count] in f32.
  device::OutputRows per_head(std::string_view name, const TensorView& view, std::int64_t batch, int count);

  /// An optional f32 for all heads or for each, which only an FP8 cache may have.
  device::Scales scales(std::string_view name, const ConstTensorView& view, int count, bool fp8) const;

  /// The pairs of bf16 that an FP8 cache's rows have if they are `wanted`, with strides that count pairs.
  template <class Void>
  device::Cache<Void> row_scales(const BasicTensorView<Void>& view, const Dims& shape, bool wanted,
                                 bool one_page = false) const {
    constexpr std::string_view name = "row_scales";
    if (!wanted) {
      forbid(name, view, "the spec's row_scales is false");
      return {};
    }
    TensorChecker own{device_, DType::bf16};
    Void* data = own.require(name, view, Dims{std::span{shape}.subspan(one_page ? 1 : 0)});
    own.require_aligned(name, 4);
    const auto stride = [&](int axis) { return view.strides[axis - (one_page ? 1 : 0)] / 2; };
    return {data, one_page ? 0 : stride(0), stride(1), stride(2)};
  }

  /// An optional [rows] of f32, with any stride, in place of `all`.
  device::RowFloats row_floats(std::string_view name, const ConstTensorView& view, std::int64_t rows,
                               float all) const;

  /// An optional vector of any dtype, with at least `bytes`.
  void* workspace(const TensorView& view, std::int64_t bytes) const;

  /// Throws unless the rows checked since the last call start on `bytes`.
  void require_aligned(std::string_view name, std::size_t bytes = 16);

  /// A [width] vector, which must be given if `needed` and only then. `why_not` ends the message otherwise.
  const void* weight(std::string_view name, const ConstTensorView& view, int width, bool needed,
                     std::string_view why_not);

  /// An optional [count] of i32 or i64, with any stride.
  device::Indices indices(std::string_view name, const ConstTensorView& view, std::int64_t count) const;

  /// `tokens` cut up by optional offsets, one more than there are sequences.
  device::Ragged ragged(const ConstTensorView& offsets, int tokens, int most_sequences) const;

  /// [rows, columns] of i32 or i64.
  device::Indices index_table(std::string_view name, const ConstTensorView& view, std::int64_t rows,
                              std::int64_t columns);

  template <class Void>
  static void forbid(std::string_view name, const BasicTensorView<Void>& view, std::string_view why) {
    if (view) fail_unwanted(name, why);
  }

  /// Rows also start this many elements into a tensor.
  void note_offset(std::int64_t elements) noexcept {
    address_bits_ |= static_cast<std::uint64_t>(elements) * size_of(dtype_);
  }

 private:
  template <class Void>
  void check(std::string_view name, const BasicTensorView<Void>& view, const Dims& shape, DType dtype) const;
  template <class Void>
  void check_rows(std::string_view name, const BasicTensorView<Void>& view);
  static void check_distinct(std::string_view name, const TensorView& view);

  [[noreturn]] static void fail_extent(std::string_view name, const ConstTensorView& view, int axis);
  [[noreturn]] static void fail_unwanted(std::string_view name, std::string_view why);

  int device_;
  DType dtype_;
  std::uint64_t address_bits_ = 0;
};

}  // namespace kjit::ops
