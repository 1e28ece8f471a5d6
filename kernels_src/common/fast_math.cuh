// One instruction each, since they take subnormal numbers for zero.
#pragma once

#include "types.cuh"

namespace kjit::device {

KJIT_CONSTANT float log2_e = 1.4426950408889634F;
KJIT_CONSTANT float ln_2 = 0.6931471805599453F;

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace kjit::device
