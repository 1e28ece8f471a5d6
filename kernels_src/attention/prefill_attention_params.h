#pragma once

#include "../matrix/schedule.h"
#include "cached_keys.h"

namespace kjit::device {

enum : int {
  prefill_header_bytes = 1024,  // of shared memory; the queries follow, and then the stages
  prefill_plan_threads = 1024,  // at most
  prefill_merge_threads = 256,
  prefill_mask_threads = 512,
  unsplit = -1,
};

/// Some of a sequence's tokens, and some of the tiles of keys that they see.
struct alignas(16) PrefillJob {
  Range tokens;
  Range tiles;   // none for the job that ends a block's work
  Range keys;    // that may be read
  int position;  // of the first token among the keys
  int sequence;
  int slot;        // in the workspace, for a part of the keys; or `unsplit`
  int head_block;  // which run of the query heads
  int tile_list;   // with a mask, which list `tiles` counts the entries of
  bool alone;      // no other tokens read its keys
};

/// Tokens whose keys were cut into parts. Their slots are neighbours.
struct alignas(16) PrefillSplit {
  Range tokens;
  Range slots;
};

struct alignas(16) PrefillCounts {
  unsigned jobs;  // for one block of heads
  unsigned splits;
  unsigned taken;  // by blocks that have done their first
};

/// What the planning kernel leaves in the workspace.
struct PrefillList {
  PrefillCounts* counts;  // null for one sequence, whose jobs need no list
  PrefillJob* jobs;
  PrefillSplit* splits;
  float* records;  // [slots, slot_tokens, query heads, a record]
  int* tiles;      // with a mask, lists of the tiles that it leaves, each after its count
  int tiles_pitch;
  int most_jobs;
  int shares;  // no job has more than one in so many of all the tiles; 0 for no limit
  int slot_tokens;
};

struct PrefillAttentionParams : CachedKeys {
  TensorMap query_map;
  TensorMap key_map;
  TensorMap value_map;
  TensorMap value_row_map;
  InputRows query;
  OutputRows output;
  OutputRows lse;
  Ragged ragged;
  PrefillList list;
  int tile_tokens;
  bool whole_tiles;  // one copy takes a tile, since every key up to the cache's end may be read
  SnippetInputs inputs;
};

}  // namespace kjit::device
