// The megakernel for one model on one target. This needs no GPU.
#pragma once

#include "models/engines/phase_list.hpp"

namespace kjit::models {

struct MegakernelPlan {
  /// Throws Unavailable, with the reason, for what the megakernel cannot serve.
  MegakernelPlan(const ModelConfig& config, Arch arch, int grid, Reach reach = Reach::near,
                 const Placement* placement = nullptr);

  Module compile(const Compiler& compiler) const;

  int blocks;
  PhaseList list;
  int stages = 0;
  int shared_bytes = 0;
  Program program;
  std::string label;  // for messages and the cache's list
};

}  // namespace kjit::models
