// FP8 (e4m3) by moving bits, which every target can do. An e4m3's exponent and mantissa, placed in the low
// end of a wider type's exponent, are its value times a power of two, subnormals included.
#pragma once

#include "types.cuh"

namespace kjit::device {

/// Bytes 1 and 3 of a word as a pair of T. NaN becomes 480.
template <class T>
u32 widen_odd_bytes(u32 word) {
  constexpr int shift = same_type<T, bf16> ? 4 : 1;
  u32 pair = (word & 0x80008000) | (word & 0x7f007f00) >> shift;
  if constexpr (same_type<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7b807b80), "r"(0x80008000));  // times 2^120
  } else {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));  // times 2^8
  }
  return pair;
}

/// Bytes 0 and 2.
template <class T>
u32 widen_even_bytes(u32 word) {
  return widen_odd_bytes<T>(word << 8);
}

/// Bytes 0 and 1.
template <class T>
u32 widen_low_bytes(u32 word) {
  return widen_odd_bytes<T>(__byte_perm(word, 0, 0x1100));
}

/// Bytes 0 and 1, and bytes 2 and 3, as pairs of f16. From sm_89 on each takes one instruction, and keeps
/// NaN.
inline Array<u32, 2> widen_to_f16(u32 word) {
#if __CUDA_ARCH__ >= 890
  Array<u32, 2> pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(word));
  return pairs;
#else
  return {widen_low_bytes<f16>(word), widen_low_bytes<f16>(word >> 16)};
#endif
}

template <class T>
uint4 widen_eight(uint2 bytes) {
  return {widen_low_bytes<T>(bytes.x), widen_low_bytes<T>(bytes.x >> 16), widen_low_bytes<T>(bytes.y),
          widen_low_bytes<T>(bytes.y >> 16)};
}

/// A cached token has a word for each head: its key's scale in bf16, and then its value's.
inline uint4 widen_row(uint2 bytes, u32 row_scales, bool is_value) {
  const u32 scale = __byte_perm(row_scales, 0, is_value ? 0x3232 : 0x1010);
  const auto scaled = [scale](u32 pair) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale), "r"(0x80008000));
    return pair;
  };
  const uint4 wide = widen_eight<bf16>(bytes);
  return {scaled(wide.x), scaled(wide.y), scaled(wide.z), scaled(wide.w)};
}

/// NaN becomes 480.
inline float e4m3_value(u32 byte) { return unpack_pair(widen_even_bytes<bf16>(byte & 0xff)).x; }

/// Rounds to nearest with ties to even, and saturates at 448.
inline u32 e4m3_bits(float value) {
  const u32 scaled = __float_as_uint(__fmul_rn(fminf(fabsf(value), 448.0F), 0x1p-120F));
  const u32 magnitude = (scaled + 0x7ffff + (scaled >> 20 & 1)) >> 20;
  return value != value ? 0x7f : magnitude | (__float_as_uint(value) >> 24 & 0x80);
}

}  // namespace kjit::device
