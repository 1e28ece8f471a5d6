#pragma once

#include "../common/views.h"

namespace kjit::device {

struct RouteExpertsParams {
  InputRows logits;
  OutputRows chosen;
  OutputRows weights;
  const float* bias;
  const float* scales;
  int tokens;
};

}  // namespace kjit::device
