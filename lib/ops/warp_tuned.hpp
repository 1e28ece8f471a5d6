#pragma once

#include <vector>

#include <kjit/ops/warp_tuning.hpp>
#include <kjit/runtime/device.hpp>

#include "ops/definition.hpp"
#include "ops/problem.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {

inline constexpr int max_vocabulary = 1 << 20;

/// The part of a Definition that ops with a WarpTuning share.
struct WarpTuned {
  static void tuning_fields(auto& tuning, auto& visit) {
    visit("warps", tuning.warps, "in a block: 1, 2, 4 or 8");
  }
  static std::vector<WarpTuning> candidates() { return {{1}, {2}, {4}, {8}}; }

  /// Gives the block's threads.
  static int resolve(WarpTuning& tuning, int usual) {
    tuning.warps = tuning.warps.value_or(usual);
    require_pow2("tuning.warps", *tuning.warps, 1, 8);
    return *tuning.warps * warp_size;
  }

  static Sizes check_sizes() { return {{"tokens", 77}}; }
  static std::vector<Sizes> bench_sizes() { return {{{"tokens", 1}}, {{"tokens", 520}}, {{"tokens", 8192}}}; }
};

}  // namespace kjit::ops
