#pragma once

#include <bit>
#include <concepts>

namespace kjit {

template <std::integral T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <std::integral T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr int ceil_pow2(int value) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(value))); }

constexpr bool is_pow2(int value) { return value > 0 && std::has_single_bit(static_cast<unsigned>(value)); }

}  // namespace kjit
