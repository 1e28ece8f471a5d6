// Element types. NVRTC has no standard library, and the toolkit's f16 and bf16 headers double a compile's
// time.
#pragma once

// NVRTC gives every constant outside a function a place in memory, used or not, and each costs the driver 4
// us to load. kjit's own kernels never take a constant's address, so they can do without.
#ifdef KJIT_FOLD_CONSTANTS
#define KJIT_CONSTANT static constexpr __device_builtin__
#else
#define KJIT_CONSTANT static constexpr
#endif

namespace kjit::device {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct bf16 {
  u16 bits;
};

struct f16 {
  u16 bits;
};

struct e4m3 {
  u8 bits;
};

template <class A, class B>
KJIT_CONSTANT bool same_type = false;
template <class A>
KJIT_CONSTANT bool same_type<A, A> = true;

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::Type;

template <class T, int N>
struct Array {
  KJIT_CONSTANT int size = N;

  constexpr T& operator[](int index) { return values[index]; }
  constexpr const T& operator[](int index) const { return values[index]; }

  T values[N];
};

KJIT_CONSTANT int warp_size = 32;
KJIT_CONSTANT u32 all_lanes = 0xffffffff;

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int ceil_pow2(int value) { return value <= 1 ? 1 : 2 * ceil_pow2(ceil_div(value, 2)); }

inline int lane_index() { return threadIdx.x % warp_size; }

/// For a value that a warp's threads share. The shuffle shows the compiler that branches on it do not
/// diverge.
inline int uniform(int value) { return __shfl_sync(all_lanes, value, 0); }

/// The warp's number in its block.
inline int warp_index() { return uniform(threadIdx.x / warp_size); }

inline float to_float(float value) { return value; }
inline float to_float(bf16 value) { return __uint_as_float(u32{value.bits} << 16); }
inline float to_float(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

/// Two values rounded to a 16-bit type, to nearest with ties to even, in one word.
template <class T>
u32 pack_pair(float low, float high) {
  u32 word;
  if constexpr (same_type<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    static_assert(same_type<T, f16>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

/// The opposite, for bf16.
inline float2 unpack_pair(u32 word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

/// Rounds to nearest, with ties to even.
template <class T>
T from_float(float value) {
  if constexpr (same_type<T, float>) {
    return value;
  } else {
    return {static_cast<u16>(pack_pair<T>(value, 0.0F))};
  }
}

}  // namespace kjit::device
