#include "ops/matrix/layer_tiling.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/math.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {

using device::Schedule;

namespace {

struct Fastest {
  void offer(const Schedule& other, double its_time) {
    if (its_time < time) *this = {other, its_time};
  }

  Schedule schedule{};
  double time = std::numeric_limits<double>::infinity();
};

}  // namespace

double LayerTiling::estimate_nanoseconds(const Schedule& s, int multiprocessors) const {
  constexpr double memory_rate = 3000;  // bytes a nanosecond
  constexpr double cluster_rate = 40;
  const int blocks = s.blocks();
  const int steps = ceil_div(s.steps, s.splits);
  const device::StageContents stage = kernels.stage(s.width);
  const double panel = std::max(kernels.column_nanoseconds * (s.width + 16), kernels.unpack_nanoseconds);
  const int groups = std::max(s.groups, s.width > 32 ? kernels.least_groups : 1);
  const double step =
      std::max({200.0, kernels.refill_nanoseconds / (s.stages - 1), stage.panels * groups * panel,
                s.stage_bytes * std::min(blocks, multiprocessors) / kernels.load_rate});
  const double products =
      ceil_div(blocks, multiprocessors) * (steps * step + 200 + 7 * s.share() * device::fragment_columns);
  const double reading =
      1.0 * weight_rows / int{device::group_rows} * inputs / stage.inputs * stage.weight_bytes / memory_rate;
  const double both = std::sqrt(std::hypot(products * products, reading * reading));  // a soft maximum
  // Large clusters are slow to find room on a full chip.
  const double clustering = s.splits <= 2                  ? 100 * (s.splits - 1)
                            : 2 * blocks > multiprocessors ? 1000 * s.splits
                                                           : 300 * s.splits - 500;
  const double start = 500.0 * s.groups + clustering;
  return start + both + s.inbox_bytes(s.share()) / cluster_rate;
}

std::vector<TileTuning> tile_candidates() {
  std::vector<TileTuning> candidates;
  for (const int features : {64, 128}) {
    for (const int splits : {1, 2, 4}) candidates.push_back({features, 0, splits, 0});
  }
  for (const int rows : {64, 128, 256}) candidates.push_back({0, rows, 0, 0});
  for (const int stages : {4, 12}) candidates.push_back({0, 0, 0, stages});
  return candidates;
}

TileTuning LayerTiling::checked(TileTuning tuning, Arch arch, bool fixed_order, int most_groups) {
  auto& [features, rows, splits, stages] = tuning;
  for (auto* field : {&features, &rows, &splits, &stages}) *field = field->value_or(0);
  require_range("tuning.tile_features", *features, 0, most_groups * device::group_rows);
  require_multiple("tuning.tile_features", *features, device::group_rows);
  require_range("tuning.tile_rows", *rows, 0, 256);
  require_multiple("tuning.tile_rows", *rows, device::fragment_columns);
  require_splits(*splits, 0, arch);
  if (fixed_order)
    require_range("tuning.splits", std::exchange(*splits, 1), 0, 1, "the spec is batch_invariant");
  if (*stages != 0) require_range("tuning.stages", *stages, 2, device::max_stages);
  return tuning;
}

int LayerTiling::max_width(int groups) const { return arch == Arch::sm_90a && groups > 1 ? 256 : 128; }

Schedule LayerTiling::schedule_for(int rows, int groups, int width) const {
  const device::StageContents stage = kernels.stage(width);
  return {.groups = groups,
          .width = width,
          .stage_bytes = round_up(stage.bytes(groups, width), 1024),
          .steps = ceil_div(inputs, stage.inputs),
          .splits = 1,
          .down = ceil_div(weight_rows, groups * device::group_rows),
          .across = device::Bands{ceil_div(rows, width)},
          .span = round_up(ceil_div(rows, ceil_div(rows, width)), kernels.span_multiple)};
}

template <class Visit>
void LayerTiling::for_each_tile(int rows, const Visit& visit) const {
  const int wanted = *tuning.tile_rows == 0 ? rows : std::min(rows, *tuning.tile_rows);
  for (const int groups : {1, 2, 3}) {
    if (*tuning.tile_features != 0 && *tuning.tile_features != groups * device::group_rows) continue;
    if (*tuning.tile_features == 0 && wanted <= 16 * (groups - 1)) continue;  // small blocks share out better
    for (const int width : kernels.widths.at(groups - 1)) {
      if (arch != Arch::sm_90a && width % 16 != 0) continue;
      const bool last =
          width >= wanted || width == std::min(max_width(groups), kernels.widths.at(groups - 1).back());
      if (last || (*tuning.tile_rows == 0 && width >= 32)) visit(schedule_for(rows, groups, width));
      if (last) break;
    }
  }
}

LayerTiling::Choice LayerTiling::choose(int rows, int multiprocessors) const {
  const std::scoped_lock lock{latest.mutex};
  if (latest.sizes != std::pair{rows, multiprocessors}) latest.choice = search(rows, multiprocessors);
  latest.sizes = {rows, multiprocessors};
  return latest.choice;
}

LayerTiling::Choice LayerTiling::search(int rows, int multiprocessors) const {
  const int room = shared_bytes_for_each(1, arch);
  Fastest of_all;
  Fastest tall;
  const auto consider = [&](Schedule schedule, int splits) {
    schedule.splits = std::clamp(splits, 1, schedule.steps);
    schedule.stages = 2;
    while (schedule.shared_bytes() > room) schedule.splits = schedule.splits - 1;
    fit_stages(schedule, room, device::max_stages);
    const double time = estimate_nanoseconds(schedule, multiprocessors);
    of_all.offer(schedule, time);
    if (schedule.groups == 3) tall.offer(schedule, time);
  };
  for_each_tile(std::max(rows, 1), [&](const Schedule& schedule) {
    consider(schedule, *tuning.splits);
    // The sums of three groups would leave too few stages.
    if (*tuning.splits != 0 || arch != Arch::sm_90a || schedule.groups == 3) return;
    for (int splits = 2; splits <= splits_that_fit(schedule.jobs(), multiprocessors); ++splits)
      consider(schedule, splits);
  });

  // Unpacking is not in the estimate, because bf12 has the bits of bf16 only with the same splits.
  Schedule best = of_all.schedule;
  const bool shows_unpacking = rows > 256 && best.groups == 2 && best.width < kernels.least_hiding_width;
  if (shows_unpacking && best.splits == 1 && tall.time <= 1.05 * of_all.time) best = tall.schedule;

  if (arch == Arch::sm_90a && best.width >= kernels.least_paired_width && best.groups > 1 &&
      best.splits == 1 && best.jobs() > multiprocessors) {
    best.paired = 1;
    best.down = ceil_div<int>(best.down, 2);
  }
  const bool narrow = best.width <= 32;
  const bool one_wave = best.blocks() <= multiprocessors;
  const int most_stages = *tuning.stages != 0 ? *tuning.stages
                          : !narrow           ? 8
                          : one_wave          ? kernels.narrow_stages
                                              : 4;
  // What a short job would never fill is left for the next kernel to start in.
  const int useful_stages = one_wave ? std::max(ceil_div(best.steps, best.splits), 2) : most_stages;
  int residents = best.groups == 1 && narrow && !one_wave ? kernels.narrow_residents : 1;
  for (;; residents /= 2) {
    fit_stages(best, shared_bytes_for_each(residents, arch), std::min(most_stages, useful_stages));
    if (best.stages >= 2 || residents == 1) break;
  }
  return {best, launch_config(best, residents * multiprocessors, arch)};
}

}  // namespace kjit::ops
