#pragma once

#include "fast_math.cuh"

namespace kjit::device {

inline float sigmoid(float value) { return __fdividef(1.0F, 1.0F + __expf(-value)); }
inline float silu(float value) { return __fdividef(value, 1.0F + __expf(-value)); }

/// x Φ(x), where log2 Φ(-|x|) is a fitted polynomial. Φ is within 3e-7, in a third of `erff`'s instructions.
inline float gelu(float value) {
  const float size = fminf(fabsf(value), 10);
  float exponent = 2.9106304e-5F;
  exponent = fmaf(exponent, size, -7.2005147e-4F);
  exponent = fmaf(exponent, size, 7.8857569e-3F);
  exponent = fmaf(exponent, size, -0.053080995F);
  exponent = fmaf(exponent, size, -0.45902279F);
  exponent = fmaf(exponent, size, -1.1511239F);
  return fmaf(-size, fast_exp2(fmaf(exponent, size, -1)), value < 0 ? 0 : value);
}

/// x (1 + tanh t) / 2 is x sigmoid(2t).
inline float gelu_tanh(float value) {
  constexpr float factor = -1.5957691216F * log2_e;
  return value * fast_reciprocal(1 + fast_exp2(value * fmaf(value * value, 0.044715F * factor, factor)));
}

}  // namespace kjit::device
