// <cmath> and <cfloat>. NVRTC has their functions, but not in std, and none of their constants.
#pragma once

// libcu++ defines some of these too, to the same values in other words.
#pragma nv_diag_suppress 47

#define INFINITY __builtin_bit_cast(float, 0x7f800000U)
#define NAN __builtin_bit_cast(float, 0x7fc00000U)
#define HUGE_VALF INFINITY
#define HUGE_VAL __builtin_bit_cast(double, 0x7ff0000000000000ULL)

#define FP_NAN 0
#define FP_INFINITE 1
#define FP_ZERO 2
#define FP_SUBNORMAL 3
#define FP_NORMAL 4

#define FLT_RADIX 2
#define FLT_ROUNDS 1
#define FLT_EVAL_METHOD 0
#define FLT_MIN 1.17549435082228750797e-38F
#define FLT_MAX 3.40282346638528859812e+38F
#define FLT_EPSILON 1.1920928955078125e-7F
#define FLT_TRUE_MIN 1.40129846432481707092e-45F
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_DECIMAL_DIG 9
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_MIN_10_EXP (-37)
#define FLT_MAX_10_EXP 38
#define FLT_HAS_SUBNORM 1
#define DBL_MIN 2.22507385850720138309e-308
#define DBL_MAX 1.79769313486231570815e+308
#define DBL_EPSILON 2.22044604925031308085e-16
#define DBL_TRUE_MIN 4.94065645841246544177e-324
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_DECIMAL_DIG 17
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_MIN_10_EXP (-307)
#define DBL_MAX_10_EXP 308
#define DBL_HAS_SUBNORM 1

#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

typedef float float_t;
typedef double double_t;

namespace std {

using ::abs, ::isfinite, ::isinf, ::isnan, ::signbit;
using ::double_t, ::float_t;

template <class T>
int fpclassify(T x) {
  const bool is_subnormal = ::fabs(double(x)) < (sizeof(T) == sizeof(float) ? FLT_MIN : DBL_MIN);
  return x != x               ? FP_NAN
         : ::isinf(double(x)) ? FP_INFINITE
         : x == 0             ? FP_ZERO
         : is_subnormal       ? FP_SUBNORMAL
                              : FP_NORMAL;
}

template <class T>
bool isnormal(T x) {
  return fpclassify(x) == FP_NORMAL;
}

#define KJIT_COMPARISON(name, test) \
  template <class A, class B>       \
  constexpr bool name(A a, B b) {   \
    return test;                    \
  }
KJIT_COMPARISON(isgreater, a > b)
KJIT_COMPARISON(isgreaterequal, a >= b)
KJIT_COMPARISON(isless, a < b)
KJIT_COMPARISON(islessequal, a <= b)
KJIT_COMPARISON(islessgreater, a<b || a> b)
KJIT_COMPARISON(isunordered, a != a || b != b)
#undef KJIT_COMPARISON

// An integer, or a float beside a double, is taken as a double. Classes keep their own overloads.
template <class T, bool = __is_class(T)>
struct kjit_promoted {};
template <class T>
struct kjit_promoted<T, false> {
  typedef double type;
};

#define KJIT_EXACT(name) using ::name, ::name##f;
#define KJIT_PROMOTING(name)                                                   \
  KJIT_EXACT(name)                                                             \
  template <class... T>                                                        \
  auto name(T... x)->decltype(::name(typename kjit_promoted<T>::type(x)...)) { \
    return ::name(double(x)...);                                               \
  }

// clang-format off
KJIT_PROMOTING(acos) KJIT_PROMOTING(acosh) KJIT_PROMOTING(asin) KJIT_PROMOTING(asinh)
KJIT_PROMOTING(atan) KJIT_PROMOTING(atan2) KJIT_PROMOTING(atanh) KJIT_PROMOTING(cbrt)
KJIT_PROMOTING(ceil) KJIT_PROMOTING(copysign) KJIT_PROMOTING(cos) KJIT_PROMOTING(cosh)
KJIT_PROMOTING(erf) KJIT_PROMOTING(erfc) KJIT_PROMOTING(exp) KJIT_PROMOTING(exp2)
KJIT_PROMOTING(expm1) KJIT_PROMOTING(fabs) KJIT_PROMOTING(fdim) KJIT_PROMOTING(floor)
KJIT_PROMOTING(fma) KJIT_PROMOTING(fmax) KJIT_PROMOTING(fmin) KJIT_PROMOTING(fmod)
KJIT_PROMOTING(hypot) KJIT_PROMOTING(ilogb) KJIT_PROMOTING(lgamma) KJIT_PROMOTING(llrint)
KJIT_PROMOTING(llround) KJIT_PROMOTING(log) KJIT_PROMOTING(log10) KJIT_PROMOTING(log1p)
KJIT_PROMOTING(log2) KJIT_PROMOTING(logb) KJIT_PROMOTING(lrint) KJIT_PROMOTING(lround)
KJIT_PROMOTING(nearbyint) KJIT_PROMOTING(nextafter) KJIT_PROMOTING(pow) KJIT_PROMOTING(remainder)
KJIT_PROMOTING(rint) KJIT_PROMOTING(round) KJIT_PROMOTING(sin) KJIT_PROMOTING(sinh)
KJIT_PROMOTING(sqrt) KJIT_PROMOTING(tan) KJIT_PROMOTING(tanh) KJIT_PROMOTING(tgamma)
KJIT_PROMOTING(trunc)
KJIT_EXACT(frexp) KJIT_EXACT(ldexp) KJIT_EXACT(modf) KJIT_EXACT(nan)
KJIT_EXACT(remquo) KJIT_EXACT(scalbln) KJIT_EXACT(scalbn)
// clang-format on
#undef KJIT_PROMOTING
#undef KJIT_EXACT

                                                                    template <class T>
                                                                    constexpr T lerp(T a, T b, T t) {
  return t == 1 ? b : a + t * (b - a);
}

}  // namespace std
