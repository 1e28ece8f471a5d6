#pragma once

#include "sequences.h"

namespace kjit::device {

enum : int {
  delta_step_columns = 8,   // of the state, for a warp
  delta_scan_columns = 16,  // and for a block
};

/// What a chunk does to one value head, apart from the state. Matrices are bf16 in two parts, which add up.
struct DeltaChunk {
  enum Matrix : int { solve_high, solve_low, mix_high, mix_low, matrices };

  /// For each token.
  struct Factors {
    float recall[recurrent_chunk];   // of Sᵀk
    float readout[recurrent_chunk];  // of Sᵀq
    float write[recurrent_chunk];    // of k eᵀ in the next state
    float decay[recurrent_chunk];    // since the chunk began
  };

  unsigned short matrix[matrices][recurrent_chunk][recurrent_chunk];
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

}  // namespace kjit::device
