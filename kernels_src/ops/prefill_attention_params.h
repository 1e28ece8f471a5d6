#pragma once

#include "../common/views.h"

namespace kjit::device {

struct PrefillAttentionParams {
  InputRows query;
  InputRows keys;  // [KV heads, keys]
  InputRows values;
  OutputRows output;
  int tokens;
  int length;  // of the cache, whose last keys are the tokens' own
};

}  // namespace kjit::device
