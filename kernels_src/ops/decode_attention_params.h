#pragma once

#include "../common/views.h"

namespace kjit::device {

/// A sequence that was split, and where its parts are in the workspace. With under two parts it is no job.
struct alignas(16) MergeJob {
  int sequence;
  int first_slot;
  int parts;
};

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
  void* workspace;  // `jobs` MergeJobs, then a record for each slot and query head
  int jobs;         // one for each sequence if there are this many, and otherwise one for each worker
  int batch;
  int capacity;     // the most keys that a sequence can have
  int least_units;  // that a sequence counts as, since even a short one has a cost
  unsigned last_page;
  int cluster;  // blocks that share each sequence and merge it themselves, or 0 if workers share the batch
};

}  // namespace kjit::device
