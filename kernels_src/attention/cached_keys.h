#pragma once

#include "../common/snippet_inputs.h"
#include "../common/views.h"

namespace kjit::device {

/// A batch's keys and values, and how a sequence's are found. A contiguous cache has one page a sequence.
struct CachedKeys {
  Cache<const void> keys;
  Cache<const void> values;
  Indices lengths;
  Indices page_table;
  long long page_table_stride;
  Scales key_scale;
  Scales value_scale;
  const float* sinks;
  int batch;
  int capacity;  // the most keys that a sequence can have
  unsigned last_page;
  bool side_by_side;  // a model's `prefill_attention` and the `decode_attention` after it each have some of
                      // the chip
  Cache<const void> row_scales;  // whose strides count words
};

}  // namespace kjit::device
