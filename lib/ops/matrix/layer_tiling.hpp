// Chooses a layer's tiles for each call, from its row count.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <kjit/ops/linear.hpp>

#include "kernels_src/matrix/layer.h"
#include "ops/matrix/product.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

void tile_tuning_fields(auto& tuning, auto& visit) {
  visit("tile_features", tuning.tile_features,
        "weight rows in a tile: 64, 128, in linear 192, or 0 to choose per call");
  visit("tile_rows", tuning.tile_rows, "the most rows of x in a tile: a multiple of 8 up to 256, or 0");
  visit("splits", tuning.splits, "blocks that share a tile's inputs: 1 to 8, or 0");
  visit("stages", tuning.stages, "the most in shared memory: 2 to 24, or 0");
}

std::vector<TileTuning> tile_candidates();

inline std::vector<Sizes> layer_bench_sizes() {
  return {{{"rows", 1}}, {{"rows", 16}}, {{"rows", 128}}, {{"rows", 4096}}};
}

template <int... Columns>
std::vector<int> list_of(device::Widths<Columns...> /*widths*/) {
  return {Columns...};
}

/// What the choice depends on in an op's kernels. Times are for one group and one panel, on an H100.
struct LayerKernels {
  std::array<std::vector<int>, 3> widths;  // with one group, with two, and if it has such a kernel with three
  std::function<device::StageContents(int width)> stage;
  double column_nanoseconds = 1.25;
  double unpack_nanoseconds = 0;
  double refill_nanoseconds = 0;  // for a stage, which the others must cover
  double load_rate = 12000;       // bytes a nanosecond, into all stages together

  // For tiles of up to 32 columns.
  int narrow_stages = 12;    // if each block has a multiprocessor to itself
  int narrow_residents = 2;  // otherwise, the blocks of one group that share one

  int least_paired_width = 176;
  int span_multiple = 1;
  int least_groups = 1;        // a wide tile takes as long as so many, if a group pauses between its products
  int least_hiding_width = 0;  // in a narrower tile, two groups do not hide each other's unpacking
};

struct LayerTiling {
  /// Checks the tuning, and sets what is unset to 0. For a `fixed_order` of summing, a tile's inputs are not
  /// split; its shape changes no bit.
  static TileTuning checked(TileTuning tuning, Arch arch, bool fixed_order, int most_groups = 2);

  int max_width(int groups) const;

  struct Choice {
    device::Schedule schedule;
    LaunchConfig config;
  };

  Choice choose(int rows, int multiprocessors) const;
  Choice search(int rows, int multiprocessors) const;

  device::Schedule schedule_for(int rows, int groups, int width) const;

  /// Fitted to an H100. It has only to rank schedules.
  double estimate_nanoseconds(const device::Schedule& schedule, int multiprocessors) const;

  /// Calls `visit(Schedule)` for each shape of tile that the tuning allows and that is worth a look.
  template <class Visit>
  void for_each_tile(int rows, const Visit& visit) const;

  Arch arch;
  TileTuning tuning;
  int weight_rows;
  int inputs;
  LayerKernels kernels;

  /// A model's layers ask for the same rows in turn, and the search is most of what a launch costs the host.
  struct Latest {
    Latest() = default;
    Latest(const Latest& /*other*/) {}
    Latest& operator=(const Latest& /*other*/) {  // NOLINT(cert-oop54-cpp): forgetting is always right
      sizes.reset();
      return *this;
    }
    ~Latest() = default;

    std::mutex mutex;
    std::optional<std::pair<int, int>> sizes;
    Choice choice{};
  };
  mutable Latest latest{};
};

}  // namespace kjit::ops
