#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <kjit/core/export.hpp>

namespace kjit {

enum class DType : std::uint8_t { bf16, f16, f32, i32, i64, u8, e4m3, i8, boolean, i16, u16, u32, u64, f64 };

constexpr std::size_t size_of(DType dtype) noexcept {
  switch (dtype) {
    case DType::i8:
    case DType::u8:
    case DType::e4m3:
    case DType::boolean:
      return 1;
    case DType::bf16:
    case DType::f16:
    case DType::i16:
    case DType::u16:
      return 2;
    case DType::f32:
    case DType::i32:
    case DType::u32:
      return 4;
    case DType::i64:
    case DType::u64:
    case DType::f64:
      return 8;
  }
  return 0;
}

KJIT_API std::string_view to_string(DType dtype) noexcept;

/// Host storage for bfloat16. Construction rounds to nearest, ties to even.
struct KJIT_API bf16 {
  bf16() = default;
  explicit bf16(double value) noexcept;
  explicit operator float() const noexcept;

  std::uint16_t bits = 0;
};

/// Host storage for IEEE half precision. Construction rounds to nearest, ties to even.
struct KJIT_API f16 {
  f16() = default;
  explicit f16(double value) noexcept;
  explicit operator float() const noexcept;

  std::uint16_t bits = 0;
};

/// Host storage for FP8 with 4 exponent bits and no infinity. Construction rounds to nearest, ties to even,
/// and saturates at 448.
struct KJIT_API e4m3 {
  e4m3() = default;
  explicit e4m3(double value) noexcept;
  explicit operator float() const noexcept;

  std::uint8_t bits = 0;
};

namespace detail {
template <class T>
struct DTypeOf {};
template <DType Value>
using DTypeConstant = std::integral_constant<DType, Value>;
// clang-format off
template <> struct DTypeOf<bf16> : DTypeConstant<DType::bf16> {};
template <> struct DTypeOf<f16> : DTypeConstant<DType::f16> {};
template <> struct DTypeOf<float> : DTypeConstant<DType::f32> {};
template <> struct DTypeOf<std::int32_t> : DTypeConstant<DType::i32> {};
template <> struct DTypeOf<std::int64_t> : DTypeConstant<DType::i64> {};
template <> struct DTypeOf<std::uint8_t> : DTypeConstant<DType::u8> {};
template <> struct DTypeOf<e4m3> : DTypeConstant<DType::e4m3> {};
template <> struct DTypeOf<std::int8_t> : DTypeConstant<DType::i8> {};
template <> struct DTypeOf<bool> : DTypeConstant<DType::boolean> {};
template <> struct DTypeOf<std::int16_t> : DTypeConstant<DType::i16> {};
template <> struct DTypeOf<std::uint16_t> : DTypeConstant<DType::u16> {};
template <> struct DTypeOf<std::uint32_t> : DTypeConstant<DType::u32> {};
template <> struct DTypeOf<std::uint64_t> : DTypeConstant<DType::u64> {};
template <> struct DTypeOf<double> : DTypeConstant<DType::f64> {};
// clang-format on
}  // namespace detail

/// The DType of a host element type.
template <class T>
inline constexpr DType dtype_of = detail::DTypeOf<T>::value;

}  // namespace kjit
