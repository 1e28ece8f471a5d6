// The megakernel for one model on one target. This needs no GPU.
#pragma once

#include <kjit/runtime/compiler.hpp>

#include "models/config.hpp"

namespace kjit::models {

struct MegakernelPlan {
  /// Throws Unavailable, with the reason, for what the megakernel cannot serve.
  MegakernelPlan(const ModelConfig& config, Arch arch, int grid);

  Module compile(const Compiler& compiler) const;

  /// The sizes of its Channels.
  struct Packets {
    int hidden;
    int projected;
    int partials;
    int mixed;
    int inner;
    int ballots;
  };

  int blocks;
  int stages = 0;
  int shared_bytes = 0;
  Packets packets{};
  Program program;
  std::string label;  // for messages and the cache's list
};

}  // namespace kjit::models
