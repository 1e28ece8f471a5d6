#pragma once

#include "../common/views.h"

namespace kjit::device {

struct DecodeAttentionParams {
  InputRows query;
  Cache<const void> keys;
  Cache<const void> values;
  OutputRows output;
  OutputRows lse;
  Indices lengths;
  Indices page_table;
  long long page_table_stride;
  Scales key_scale;
  Scales value_scale;
  void* workspace;  // a record for each slot and query head
  int workers;
  int jobs;  // to merge: one for each sequence if there are this many, and otherwise one for each worker
  int batch;
  int capacity;     // the most keys that a sequence can have
  int least_units;  // that a sequence counts as, since even a short one has a cost
  unsigned last_page;
  int cluster;  // blocks that share each sequence and merge it themselves, or 0 if workers share the batch
};

}  // namespace kjit::device
