// <limits>, for the built-in types.
#pragma once

#include "integers.h"
#include "maths.h"

namespace std {

enum float_round_style {
  round_indeterminate = -1,
  round_toward_zero,
  round_to_nearest,
  round_toward_infinity,
  round_toward_neg_infinity
};
enum float_denorm_style { denorm_indeterminate = -1, denorm_absent, denorm_present };

/// What tells integers from floating-point numbers.
template <bool floating>
struct kjit_kind_of_number {
  static constexpr bool is_specialized = true;
  static constexpr bool is_bounded = true;
  static constexpr bool is_integer = !floating;
  static constexpr bool is_exact = !floating;
  static constexpr bool is_iec559 = floating;
  static constexpr bool has_infinity = floating;
  static constexpr bool has_quiet_NaN = floating;
  static constexpr bool has_signaling_NaN = floating;
  static constexpr bool has_denorm_loss = false;
  static constexpr bool tinyness_before = false;
  static constexpr bool traps = false;
  static constexpr float_denorm_style has_denorm = floating ? denorm_present : denorm_absent;
  static constexpr float_round_style round_style = floating ? round_to_nearest : round_toward_zero;
  static constexpr int radix = 2;
};

template <class T>
struct numeric_limits : kjit_kind_of_number<false> {
  static_assert(T(1) / 2 == 0, "for this type, use cuda::std::numeric_limits");

  static constexpr bool is_signed = T(-1) < T(1);
  static constexpr int digits = T(2) == T(1) ? 1 : CHAR_BIT * sizeof(T) - is_signed;
  static constexpr bool is_modulo = !is_signed && digits > 1;
  static constexpr int digits10 = digits * 30103 / 100000;
  static constexpr int max_digits10 = 0;
  static constexpr int min_exponent = 0;
  static constexpr int max_exponent = 0;
  static constexpr int min_exponent10 = 0;
  static constexpr int max_exponent10 = 0;

  static constexpr T max() { return ((T(1) << (digits - 1)) - 1) * 2 + 1; }
  static constexpr T min() { return is_signed ? ~max() : 0; }
  static constexpr T lowest() { return min(); }
  static constexpr T epsilon() { return 0; }
  static constexpr T round_error() { return 0; }
  static constexpr T denorm_min() { return 0; }
  static constexpr T infinity() { return 0; }
  static constexpr T quiet_NaN() { return 0; }
  static constexpr T signaling_NaN() { return 0; }
};

template <class T>
struct numeric_limits<const T> : numeric_limits<T> {};
template <class T>
struct numeric_limits<volatile T> : numeric_limits<T> {};
template <class T>
struct numeric_limits<const volatile T> : numeric_limits<T> {};

#define KJIT_FLOATING_LIMITS(T, PREFIX, signaling_bits)                                  \
  template <>                                                                            \
  struct numeric_limits<T> : kjit_kind_of_number<true> {                                 \
    static constexpr bool is_signed = true;                                              \
    static constexpr bool is_modulo = false;                                             \
    static constexpr int digits = PREFIX##_MANT_DIG;                                     \
    static constexpr int digits10 = PREFIX##_DIG;                                        \
    static constexpr int max_digits10 = PREFIX##_DECIMAL_DIG;                            \
    static constexpr int min_exponent = PREFIX##_MIN_EXP;                                \
    static constexpr int max_exponent = PREFIX##_MAX_EXP;                                \
    static constexpr int min_exponent10 = PREFIX##_MIN_10_EXP;                           \
    static constexpr int max_exponent10 = PREFIX##_MAX_10_EXP;                           \
                                                                                         \
    static constexpr T max() { return PREFIX##_MAX; }                                    \
    static constexpr T min() { return PREFIX##_MIN; }                                    \
    static constexpr T lowest() { return -max(); }                                       \
    static constexpr T epsilon() { return PREFIX##_EPSILON; }                            \
    static constexpr T round_error() { return 0.5; }                                     \
    static constexpr T denorm_min() { return PREFIX##_TRUE_MIN; }                        \
    static constexpr T infinity() { return INFINITY; }                                   \
    static constexpr T quiet_NaN() { return NAN; }                                       \
    static constexpr T signaling_NaN() { return __builtin_bit_cast(T, signaling_bits); } \
  }

KJIT_FLOATING_LIMITS(float, FLT, 0x7fa00000U);
KJIT_FLOATING_LIMITS(double, DBL, 0x7ff4000000000000ULL);
#undef KJIT_FLOATING_LIMITS

}  // namespace std
