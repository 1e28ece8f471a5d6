#pragma once

#include "../common/views.h"

namespace kjit::device {

struct QkvPostprocessParams {
  struct Part {
    InputRows from;
    OutputRows to;
    const void* weight;
  };

  Part query;
  Part key;
  Part value;
  Positions positions;
  long long tokens;
  bool aligned;  // every head starts on 16 bytes
};

}  // namespace kjit::device
