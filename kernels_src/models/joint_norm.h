// For both the host compiler and NVRTC.
#pragma once

namespace kjit::device {

enum : int { joint_norm_threads = 256 };

/// Of each token's queries, and of its keys, which follow them.
struct JointNormParams {
  void* heads;
  long long stride;
  int widths[2];
  const void* weights[2];
  float* squares;  // [tokens, 2]
  int ranks;       // whose squares those are the sum of
  float epsilon;
};

}  // namespace kjit::device
