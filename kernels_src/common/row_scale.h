// How a row of an FP8 cache gets its own scale, for both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

constexpr float least_row_scale() { return 0x1p-64F; }

/// For a row of bf16 with this largest magnitude, which is then stored exactly, as 256. A row that is not
/// finite gets NaN.
constexpr float row_scale_for(float largest) {
  const float scale = largest / 256;
  return (scale < least_row_scale() ? least_row_scale() : scale) + 0 * largest;
}

}  // namespace kjit::device
