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
  }
  return "unknown";
}

bf16::bf16(double value) noexcept : bits{SmallFloat<8, 7>::encode(value)} {}
bf16::operator float() const noexcept { return static_cast<float>(SmallFloat<8, 7>::decode(bits)); }

f16::f16(double value) noexcept : bits{SmallFloat<5, 10>::encode(value)} {}
f16::operator float() const noexcept { return static_cast<float>(SmallFloat<5, 10>::decode(bits)); }

}  // namespace kjit
