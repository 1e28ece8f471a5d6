// Rounding activations to 8 bits, on a scale that takes their largest magnitude to the largest number.
#pragma once

#include "chunk.cuh"
#include "fp8.cuh"
#include "reduce.cuh"

namespace kjit::device {

KJIT_CONSTANT float largest_e4m3 = 448;
KJIT_CONSTANT float rounder =
    0x1.8p23F;                           // added to a float, it leaves the nearest integer in the lowest bits
KJIT_CONSTANT int fp8_group_lanes = 16;  // whose chunks make a group of 128

/// The bits of the largest magnitude of 16-bit elements. As integers, NaN is the largest.
template <class T>
u32 largest_bits(const Chunk<T>& chunk) {
  u32 pair = 0;
#pragma unroll
  for (const u32 word : chunk.words) pair = __vmaxu2(pair, word & 0x7fff7fff);
  return max(pair >> 16, pair & 0xffff);
}

struct Rounding {
  template <class T>
  static Rounding of_largest(u32 bits, float most) {
    constexpr float largest_float = 0x1.fffffep127F;
    const float largest = to_float(T{static_cast<u16>(bits)});
    return {fminf(__fdiv_rn(most, largest), largest_float), __fdiv_rn(largest, most)};
  }

  /// A row that is not finite keeps its scale, which is not.
  Rounding with_scale(float fixed) const {
    return isfinite(scale) ? Rounding{__fdiv_rn(1, fixed), fixed} : *this;
  }

  /// The nearest integer from -most - 1 to most, plus `rounder`.
  float raised_integer(float x, float most) const {
    return fminf(fmaxf(__fmaf_rn(x, factor, rounder), rounder - most - 1), rounder + most);
  }

  template <class T>
  uint2 to_e4m3(const Chunk<T>& x) const {
    Array<u16, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = __fmul_rn(x[2 * i], factor);
      const float high = __fmul_rn(x[2 * i + 1], factor);
#if __CUDA_ARCH__ >= 890
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
#else
      pairs[i] = e4m3_bits(low) | e4m3_bits(high) << 8;
#endif
    }
    return {pairs[0] | u32{pairs[1]} << 16, pairs[2] | u32{pairs[3]} << 16};
  }

  float factor;
  float scale;
};

/// Of the group that this chunk is in. The whole warp must call it.
template <class T>
Rounding fp8_group_rounding(const Chunk<T>& chunk) {
  return Rounding::of_largest<T>(across_lanes<1, fp8_group_lanes>(largest_bits(chunk), Larger{}),
                                 largest_e4m3);
}

}  // namespace kjit::device
