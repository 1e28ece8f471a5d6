#pragma once

#include "../common/views.h"

namespace kjit::device {

struct RmsNormParams {
  InputRows x;
  InputRows residual;
  OutputRows y;
  OutputRows sum;
  const void* weight;
  const void* post_weight;
  const float* sum_scale;
  float* scales;  // of y in FP8
  long long scales_stride;
  long long rows;
  long long inner_rows;  // how many rows share an outer index
  bool aligned;          // every row starts on 16 bytes
};

}  // namespace kjit::device
