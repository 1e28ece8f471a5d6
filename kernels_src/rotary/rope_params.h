#pragma once

#include "../common/views.h"

namespace kjit::device {

struct RopeParams {
  InputRows x;
  OutputRows y;
  Positions positions;
  long long tokens;
  bool aligned;  // every head starts on 16 bytes
};

}  // namespace kjit::device
