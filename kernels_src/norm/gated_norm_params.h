#pragma once

#include "../common/views.h"

namespace kjit::device {

struct GatedNormParams {
  InputRows x;
  InputRows gate;
  const float* weight;
  OutputRows y;
  long long rows;  // tokens times heads
};

}  // namespace kjit::device
