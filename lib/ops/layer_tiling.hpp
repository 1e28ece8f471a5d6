// Chooses a layer's tiles for each call, from its row count.
#pragma once

#include <vector>

#include <kjit/ops/linear.hpp>

#include "ops/product.hpp"

namespace kjit::ops {

void tile_tuning_fields(auto& tuning, auto& visit) {
  visit("tile_features", tuning.tile_features, "weight rows in a tile: 64, 128, or 0 to choose per call");
  visit("tile_rows", tuning.tile_rows, "the most rows of x in a tile: a multiple of 8 up to 256, or 0");
  visit("splits", tuning.splits, "blocks that share a tile's inputs: 1 to 8, or 0");
  visit("stages", tuning.stages, "the most in shared memory: 2 to 24, or 0");
}

std::vector<TileTuning> tile_candidates();

struct LayerTiling {
  /// Checks the tuning, and sets what is unset to 0.
  static TileTuning checked(TileTuning tuning, Arch arch);

  int max_width(int groups) const;

  struct Choice {
    device::Schedule schedule;
    LaunchConfig config;
  };

  Choice choose(int rows, int multiprocessors) const;

  device::Schedule schedule_for(int rows, int groups, int width) const;

  /// Calls `visit(Schedule)` for each shape of tile that the tuning allows and that is worth a look.
  template <class Visit>
  void for_each_tile(int rows, const Visit& visit) const;

  Arch arch;
  TileTuning tuning;
  int weight_rows;
  int inputs;
};

}  // namespace kjit::ops
