#include <kjit/core/dtype.hpp>

#include "core/small_float.hpp"

namespace kjit {

std::string_view to_string(DType dtype) noexcept {
  switch (dtype) {
    case DType::bf16:
      return "bf16";
    case DType::f16:
      return "f16";
    case DType::f32:
      return "f32";
    case DType::i32:
      return "i32";
    case DType::i64:
      return "i64";
    case DType::u8:
      return "u8";
    case DType::e4m3:
      return "e4m3";
    case DType::i8:
      return "i8";
  }
  return "unknown";
}

bf16::bf16(double value) noexcept : bits{SmallFloat<8, 7>::encode(value)} {}
bf16::operator float() const noexcept { return static_cast<float>(SmallFloat<8, 7>::decode(bits)); }

f16::f16(double value) noexcept : bits{SmallFloat<5, 10>::encode(value)} {}
f16::operator float() const noexcept { return static_cast<float>(SmallFloat<5, 10>::decode(bits)); }

// An e4m3 over 256 has the same exponent and mantissa in a format with one more exponent bit.
e4m3::e4m3(double value) noexcept {
  const unsigned magnitude =
      std::isnan(value) ? 0x7f : SmallFloat<5, 3>::encode(std::min(std::abs(value), 448.0) / 256);
  bits = static_cast<std::uint8_t>(magnitude | (std::signbit(value) ? 0x80U : 0));
}

e4m3::operator float() const noexcept {
  const auto magnitude = static_cast<std::uint16_t>(bits & 0x7fU);
  if (magnitude == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  return static_cast<float>(SmallFloat<5, 3>::decode(magnitude) * (bits == magnitude ? 256 : -256));
}

}  // namespace kjit
