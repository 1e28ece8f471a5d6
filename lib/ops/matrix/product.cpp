#include "ops/matrix/product.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {

FlatRows flatten_rows(std::string_view name, const ConstTensorView& view) {
  const int last = view.shape.rank() - 1;
  FlatRows rows{1, view.shape[last]};
  if (view.shape.elements() == 0) return {0, rows.stride};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (rows.count == 1) rows.stride = view.strides[axis];
    if (view.strides[axis] != rows.stride * rows.count) {
      fail("{}: the rows of shape {} with strides {} take more than one stride to walk", name,
           to_string(view.shape), to_string(view.strides));
    }
    rows.count *= view.shape[axis];
  }
  return rows;
}

Dims with_width(std::string_view name, const ConstTensorView& view, int width) {
  TensorChecker::extent(name, view, 0);
  Dims shape = view.shape;
  shape[shape.rank() - 1] = width;
  return shape;
}

device::Matrix require_matrix(TensorChecker& check, std::string_view name, const ConstTensorView& view,
                              const Dims& shape) {
  constexpr std::int64_t max_rows = 1 << 24;
  check.require(name, view, shape);
  check.require_aligned(name);
  const FlatRows rows = flatten_rows(name, view);
  const auto columns = static_cast<int>(shape[shape.rank() - 1]);
  if (rows.stride < columns)
    fail("{}: its rows must ascend and not overlap, got strides {}", name, to_string(view.strides));
  if (rows.count > max_rows) fail("{}: expected at most {} rows, got {}", name, max_rows, rows.count);
  return {.data = view.data, .stride = rows.stride, .rows = static_cast<int>(rows.count), .columns = columns};
}

void require_splits(int splits, int least, Arch arch) {
  const bool hopper = arch == Arch::sm_90a;
  require_range("tuning.splits", splits, least, hopper ? max_splits : 1, hopper ? "" : "splits need sm_90a");
}

int splits_that_fit(int jobs, int multiprocessors) {
  // Clusters do not reach across the chip's partitions, so those larger than a pair never quite fill it.
  return jobs > multiprocessors / 2 ? 1 : std::clamp(multiprocessors * 9 / 10 / jobs, 2, max_splits);
}

void fit_stages(device::Schedule& schedule, int room, int most) {
  schedule.stages = 0;
  schedule.stages = std::min((room - schedule.shared_bytes()) / schedule.stage_bytes, most);
}

int block_threads(int groups, Arch arch) {
  const int loaders = arch == Arch::sm_90a && groups == 1 ? warp_size : device::group_threads;
  return groups * device::group_threads + loaders;
}

LaunchConfig launch_config(const device::Schedule& schedule, int blocks, Arch arch) {
  const int clusters =
      schedule.splits > 1 ? schedule.jobs() : std::min(schedule.jobs(), blocks / schedule.cluster());
  return {.grid = std::int64_t{clusters} * schedule.cluster(),
          .block = block_threads(schedule.groups, arch),
          .shared_bytes = static_cast<std::size_t>(schedule.shared_bytes()),
          .cluster = schedule.cluster(),
          .dependent = true};
}

}  // namespace kjit::ops
