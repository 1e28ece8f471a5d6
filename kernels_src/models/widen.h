// For both the host compiler and NVRTC.
#pragma once

#include "page.h"

namespace kjit::device {

enum : int { widen_threads = 256 };

/// One layer's pages in FP8, and as many in bf16 as some sequences need.
struct WidenParams {
  const void* narrow[2];  // keys and values
  void* wide[2];
  const unsigned* row_scales;  // if it has those,
  const float* head_scales;    // and else [2, heads]
  const int* offsets;
  const int* lengths;
  const int* table;
  const int* wide_table;
  int table_pitch;
  int head_dim;
  int window;
};

}  // namespace kjit::device
