// A model's steps as the megakernel's phases. This needs no GPU.
#pragma once

#include <array>

#include "kernels_src/megakernel/params.h"
#include "models/engines/device_memory.hpp"
#include "models/engines/device_weights.hpp"

namespace kjit::models {

/// Where the phases' operands are.
struct Placement {
  const DeviceWeights& weights;
  const DeviceMemory& memory;  // of one sequence
  TensorView page_tables;      // a row for each group
};

struct PhaseList {
  /// With no placement the operands are null, and all else is the same. Throws Unavailable, with the reason,
  /// for a step that the megakernel cannot serve.
  static PhaseList of(const ModelConfig& config, Reach reach, int blocks, const Placement* placement);

  int phases = 0;
  std::vector<device::megakernel::Word> words;
  std::string kinds;  // as C++
  int scratch_bytes = 0;
  int least_blocks = 0;
  std::array<int, device::megakernel::channel_count> packets{};
};

}  // namespace kjit::models
