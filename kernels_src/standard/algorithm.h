// What kernels take from <algorithm>, which libcu++ has only in its newest releases.
#pragma once

namespace std {

#define KJIT_EXTREME(name, first, second)                      \
  template <class T, class Less>                               \
  constexpr const T& name(const T& a, const T& b, Less less) { \
    return less(first, second) ? b : a;                        \
  }                                                            \
  template <class T>                                           \
  constexpr const T& name(const T& a, const T& b) {            \
    return first < second ? b : a;                             \
  }                                                            \
  template <class T>                                           \
  constexpr T name(initializer_list<T> values) {               \
    T best = *values.begin();                                  \
    for (const T& value : values) best = name(best, value);    \
    return best;                                               \
  }
KJIT_EXTREME(min, b, a)
KJIT_EXTREME(max, a, b)
#undef KJIT_EXTREME

template <class T>
constexpr const T& clamp(const T& value, const T& least, const T& most) {
  return value < least ? least : most < value ? most : value;
}

}  // namespace std
