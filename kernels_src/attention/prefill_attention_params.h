#pragma once

#include "../common/views.h"
#include "../matrix/schedule.h"

namespace kjit::device {

enum : int { prefill_barrier_bytes = 1024 };  // the queries follow them in shared memory, then the stages

/// Each matrix has a layer for each head.
struct PrefillAttentionParams {
  Matrix query;
  Matrix keys;  // the last are the tokens' own
  Matrix values;
  OutputRows output;
  int jobs;
};

}  // namespace kjit::device
