#pragma once

namespace kjit::device {

inline float sigmoid(float value) { return __fdividef(1.0F, 1.0F + __expf(-value)); }
inline float silu(float value) { return __fdividef(value, 1.0F + __expf(-value)); }

inline float gelu(float value) { return 0.5F * value * (1.0F + erff(0.70710678F * value)); }

/// x (1 + tanh t) / 2 is x sigmoid(2t).
inline float gelu_tanh(float value) {
  return __fdividef(value, 1.0F + __expf(-1.5957691216F * value * (1.0F + 0.044715F * value * value)));
}

}  // namespace kjit::device
