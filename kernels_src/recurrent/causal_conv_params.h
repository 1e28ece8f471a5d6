#pragma once

#include "sequences.h"

namespace kjit::device {

enum : int { conv_strip = 8 };  // tokens for a thread; the first strip alone must reach back into the state

struct CausalConvParams {
  InputRows x;
  InputRows weight;
  OutputRows y;
  RecurrentBatch batch;
  const void* bias;
};

}  // namespace kjit::device
