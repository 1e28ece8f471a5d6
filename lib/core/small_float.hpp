#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace kjit {

/// Conversions for an IEEE-style format of at most 16 bits, straight from double so that nothing rounds
/// twice.
template <int ExponentBits, int MantissaBits>
class SmallFloat {
 public:
  static std::uint16_t encode(double value) noexcept {
    const unsigned sign = std::signbit(value) ? sign_bit : 0;
    if (std::isnan(value)) return sign_bit - 1;
    const double magnitude = std::abs(value);
    const int exponent = std::max(static_cast<int>(bits_of(magnitude) >> 52U) - 1023, 1 - bias);
    if (exponent > bias) return static_cast<std::uint16_t>(sign | infinity);

    // The sum's last place is the format's last place, so the addition does the rounding.
    const double shifter = power_of_two(exponent + 52 - MantissaBits);
    const auto significand = static_cast<unsigned>(bits_of(magnitude + shifter) - bits_of(shifter));
    // The leading one, and a carry out of the mantissa, both count into the exponent field.
    return static_cast<std::uint16_t>(sign |
                                      (static_cast<unsigned>(exponent + bias - 1) * one + significand));
  }

  static double decode(std::uint16_t bits) noexcept {
    const unsigned magnitude = bits & (sign_bit - 1);
    if (magnitude > infinity) return std::numeric_limits<double>::quiet_NaN();
    const int field = static_cast<int>(magnitude / one);
    const unsigned significand = magnitude % one + (field > 0 ? one : 0);
    const double value = magnitude == infinity
                             ? std::numeric_limits<double>::infinity()
                             : significand * power_of_two(std::max(field, 1) - bias - MantissaBits);
    return (bits & sign_bit) != 0 ? -value : value;
  }

 private:
  static constexpr int bias = (1 << (ExponentBits - 1)) - 1;
  static constexpr unsigned one = 1U << MantissaBits;
  static constexpr unsigned sign_bit = one << ExponentBits;
  static constexpr unsigned infinity = sign_bit - one;

  static std::uint64_t bits_of(double value) noexcept { return std::bit_cast<std::uint64_t>(value); }
  static double power_of_two(int exponent) noexcept {
    return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52U);
  }
};

}  // namespace kjit
