#pragma once

#include "../common/views.h"

namespace kjit::device {

struct QkvPostprocessParams {
  struct Part {
    InputRows from;
    OutputRows to;
    const void* weight;
    Cache<void> cache;
    Scales scale;
    Cache<void> row_scales;  // whose strides count pairs
  };

  Part query;
  Part key;
  Part value;
  Positions positions;
  Indices slots;
  long long slot_count;
  long long rows_per_page;
  long long tokens;
  bool aligned;  // every head starts on 16 bytes
};

}  // namespace kjit::device
