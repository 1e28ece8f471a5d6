#pragma once

#include "../common/views.h"

namespace kjit::device {

struct MergeAttentionParams {
  Cache<const void> parts;     // [parts, batch, heads, dim]
  Cache<const void> part_lse;  // [parts, batch, heads]
  OutputRows output;
  OutputRows lse;
  long long batch;
  int count;
};

}  // namespace kjit::device
