#pragma once

namespace kjit::device {

inline float sigmoid(float value) { return __fdividef(1.0F, 1.0F + __expf(-value)); }
inline float silu(float value) { return __fdividef(value, 1.0F + __expf(-value)); }

}  // namespace kjit::device
