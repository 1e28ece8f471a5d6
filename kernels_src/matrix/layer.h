// What the linear layers share, for both the host compiler and NVRTC.
#pragma once

#include "../common/snippet_inputs.h"
#include "schedule.h"

namespace kjit::device {

/// A stage holds panels of x, and each group's weights for the same inputs.
struct StageContents {
  constexpr int bytes(int groups, int width) const {
    return width * (panels * panel_row_bytes + token_bytes) + groups * weight_bytes;
  }

  int panels;
  int inputs;
  int weight_bytes;
  int token_bytes = 0;  // of scales
};

struct LayerOutput {
  int features;
  const void* bias;
  const void* residual;
  long long residual_stride;
  void* y;
  long long y_stride;
  bool wide_residual;  // it has y's f32, and not the layer's dtype
  SnippetInputs inputs;
};

}  // namespace kjit::device
