#include "ops/element.hpp"

#include <cstring>
#include <type_traits>

namespace kjit::ops {
namespace {

/// Calls `visit` with a value of the host type for `dtype`.
template <class Visit>
auto with_element_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::bf16:
      return visit(bf16{});
    case DType::f16:
      return visit(f16{});
    case DType::f32:
      return visit(float{});
    case DType::i32:
      return visit(std::int32_t{});
    case DType::i64:
      return visit(std::int64_t{});
    case DType::e4m3:
      return visit(e4m3{});
    case DType::i8:
      return visit(std::int8_t{});
    case DType::i16:
      return visit(std::int16_t{});
    case DType::u16:
      return visit(std::uint16_t{});
    case DType::u32:
      return visit(std::uint32_t{});
    case DType::u64:
      return visit(std::uint64_t{});
    case DType::f64:
      return visit(double{});
    case DType::boolean:  // as a byte, since a guard band has all its bits set
    case DType::u8:
      break;
  }
  return visit(std::uint8_t{});
}

}  // namespace

void write_element(DType dtype, double value, std::byte* bytes) {
  with_element_type(dtype, [&]<class T>(T element) {
    element = static_cast<T>(value);
    std::memcpy(bytes, &element, sizeof(T));
  });
}

double read_element(DType dtype, const std::byte* bytes) {
  return with_element_type(dtype, [&]<class T>(T element) {
    std::memcpy(&element, bytes, sizeof(T));
    return static_cast<double>(static_cast<std::conditional_t<std::is_class_v<T>, float, T>>(element));
  });
}

}  // namespace kjit::ops
