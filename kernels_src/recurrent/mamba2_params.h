#pragma once

#include "sequences.h"

namespace kjit::device {

enum : int {
  mamba_step_rows = 8,   // of a head's state, for a warp
  mamba_scan_rows = 16,  // likewise
};

struct Mamba2Params {
  InputRows x;
  InputRows b;
  InputRows c;
  InputRows dt;
  const float* a_log;
  const float* dt_bias;
  const float* d;
  OutputRows y;
  RecurrentBatch batch;
};

}  // namespace kjit::device
