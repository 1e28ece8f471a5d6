#pragma once

#include "../common/views.h"

namespace kjit::device {

enum : int { latent_threads = 128, head_tile_tokens = 64, head_tile_outputs = 32 };

/// Rows of heads are [tokens, heads, dims].
struct LatentParams {
  int tokens;
  InputRows queries;
  InputRows keys;  // a latent, and then the part to rotate
  const int* positions;
  const int* places;  // in the cache, or negative
  const void* norm;
  const void* expansion;
  void* cache;
  OutputRows absorbed;
  InputRows attended;
  OutputRows outputs;
};

}  // namespace kjit::device
