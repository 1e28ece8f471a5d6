// The megakernel for one model on one target. This needs no GPU.
#pragma once

#include "engine/megakernel/phase_list.hpp"

namespace kjit::models {

/// A kernel is compiled for each of these most tokens in a pass.
inline constexpr std::array<int, 4> megakernel_widths{1, 2, 8, device::megakernel::max_tokens};

/// The least of them that holds so many.
int megakernel_width(int tokens);

/// A drafter's lone tokens follow drafts that the host has not seen checked.
inline bool always_shifts(const ModelConfig& config) { return config.kept_width > 0; }

struct MegakernelPlan {
  /// Throws Unavailable, with the reason, for what the megakernel cannot serve.
  MegakernelPlan(const ModelConfig& config, Arch arch, const MegakernelShape& shape,
                 const Placement* placement = nullptr);

  Module compile(const Compiler& compiler) const;

  PhaseList list;
  int ring_bytes = 0;
  int shared_bytes = 0;
  Program program;
  std::string label;  // for messages and the cache's list
};

}  // namespace kjit::models
