#pragma once

#include "sequences.h"

namespace kjit::device {

enum : int {
  delta_chunk = 32,         // tokens
  delta_most_steps = 6,     // more tokens are worth a chunk
  delta_step_columns = 8,   // of the state, for a warp
  delta_scan_columns = 16,  // and for a block
};

/// What a chunk does to one value head, apart from the state. Matrices are bf16 in two parts, which add up.
struct DeltaChunk {
  enum Matrix : int { solve_high, solve_low, mix_high, mix_low, matrices };

  /// For each token.
  struct Factors {
    float recall[delta_chunk];   // of Sᵀk
    float readout[delta_chunk];  // of Sᵀq
    float write[delta_chunk];    // of k eᵀ in the next state
    float decay[delta_chunk];    // since the chunk began
  };

  unsigned short matrix[matrices][delta_chunk][delta_chunk];
  Factors factors;
};

struct DeltaRuleParams {
  InputRows query;
  InputRows key;
  InputRows value;
  InputRows a;
  InputRows b;
  const float* a_log;
  const float* dt_bias;
  OutputRows output;
  DeltaChunk* chunks;  // [chunks, value heads]
  int most_chunks;
  RecurrentBatch batch;
};

/// How many of a sequence's tokens go in chunks, when its state is to be left after `kept`. The rest go one
/// by one.
constexpr int chunked_tokens(int kept, bool whole_chunks) {
  return whole_chunks ? kept / delta_chunk * delta_chunk : kept > delta_most_steps ? kept : 0;
}

}  // namespace kjit::device
