#pragma once

#include "cached_keys.h"

namespace kjit::device {

struct DecodeAttentionParams : CachedKeys {
  InputRows query;
  OutputRows output;
  OutputRows lse;
  void* workspace;  // a record for each slot and query head
  int workers;
  int jobs;  // to merge: one for each sequence if there are this many, and otherwise one for each worker
  int least_units;  // that a sequence counts as, since even a short one has a cost
  int cluster;  // blocks that share each sequence and merge it themselves, or 0 if workers share the batch
  SnippetInputs inputs;
};

}  // namespace kjit::device
