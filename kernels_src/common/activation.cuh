#pragma once

namespace kjit::device {

inline float sigmoid(float value) { return __fdividef(1.0F, 1.0F + __expf(-value)); }
inline float silu(float value) { return __fdividef(value, 1.0F + __expf(-value)); }

/// A cap of 0 is none.
inline float soft_capped(float value, float cap) { return cap > 0 ? cap * tanhf(value / cap) : value; }

/// x (1 + tanh t) / 2 is x sigmoid(2t).
inline float gelu_tanh(float value) {
  return __fdividef(value, 1.0F + __expf(-1.5957691216F * value * (1.0F + 0.044715F * value * value)));
}

template <bool Gelu>
float gate_of(float value) {
  return Gelu ? gelu_tanh(value) : silu(value);
}

}  // namespace kjit::device
