#pragma once

#include "../common/views.h"

namespace kjit::device {

enum : int { conv_strip = 8 };  // tokens for a thread; the first strip alone must reach back into the state

struct CausalConvParams {
  InputRows x;
  InputRows weight;
  OutputRows state;
  OutputRows y;
  int tokens;
};

}  // namespace kjit::device
