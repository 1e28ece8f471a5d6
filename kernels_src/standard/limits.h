// <limits>, for the built-in types.
#pragma once

#include "integers.h"
#include "maths.h"

namespace std {

template <class T>
struct numeric_limits {
  static_assert(T(1) / 2 == 0, "for this type, use cuda::std::numeric_limits");

  static constexpr bool is_specialized = true;
  static constexpr bool is_integer = true;
  static constexpr bool is_signed = T(-1) < T(1);
  static constexpr bool has_infinity = false;
  static constexpr bool has_quiet_NaN = false;
  static constexpr int digits = T(2) == T(1) ? 1 : CHAR_BIT * sizeof(T) - is_signed;

  static constexpr T max() { return ((T(1) << (digits - 1)) - 1) * 2 + 1; }
  static constexpr T min() { return is_signed ? ~max() : 0; }
  static constexpr T lowest() { return min(); }
  static constexpr T epsilon() { return 0; }
  static constexpr T denorm_min() { return 0; }
  static constexpr T infinity() { return 0; }
  static constexpr T quiet_NaN() { return 0; }
};

template <class T>
struct numeric_limits<const T> : numeric_limits<T> {};

#define KJIT_FLOATING_LIMITS(T, PREFIX)                           \
  template <>                                                     \
  struct numeric_limits<T> {                                      \
    static constexpr bool is_specialized = true;                  \
    static constexpr bool is_integer = false;                     \
    static constexpr bool is_signed = true;                       \
    static constexpr bool has_infinity = true;                    \
    static constexpr bool has_quiet_NaN = true;                   \
    static constexpr int digits = PREFIX##_MANT_DIG;              \
                                                                  \
    static constexpr T max() { return PREFIX##_MAX; }             \
    static constexpr T min() { return PREFIX##_MIN; }             \
    static constexpr T lowest() { return -max(); }                \
    static constexpr T epsilon() { return PREFIX##_EPSILON; }     \
    static constexpr T denorm_min() { return PREFIX##_TRUE_MIN; } \
    static constexpr T infinity() { return INFINITY; }            \
    static constexpr T quiet_NaN() { return NAN; }                \
  }

KJIT_FLOATING_LIMITS(float, FLT);
KJIT_FLOATING_LIMITS(double, DBL);
#undef KJIT_FLOATING_LIMITS

}  // namespace std
