#include "ops/gram/gram.hpp"

#include <algorithm>

#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<GramSpec>;
using device::Schedule;

constexpr int stage_bytes = 2 * device::gram_tile * device::gram_step_rows * 2;
constexpr int max_direct_rows = 1 << 20;
constexpr std::int64_t slab_bytes = 128 << 20;

int prepared_stride(const GramSpec& spec) { return round_up(spec.columns, device::panel_columns); }

int prepared_rows(const GramSpec& spec, int rows) {
  return spec.dtype == DType::f32 ? 2 * round_up(rows, device::gram_split_rows) : rows;
}

/// A slab should be long enough to hide the pass over H that each one makes.
int rows_in_slab(const GramSpec& spec) {
  const std::int64_t fitting =
      slab_bytes / (prepared_stride(spec) * static_cast<std::int64_t>(size_of(spec.dtype)));
  return static_cast<int>(
      std::bit_floor(static_cast<std::uint64_t>(std::clamp<std::int64_t>(fitting, 512, 4096))));
}

}  // namespace

Self::Plan Self::plan(Spec spec, Arch arch) {
  require_dtype("dtype", spec.dtype);
  require_range("columns", spec.columns, 1, max_features);
  auto& [stages, splits] = spec.tuning;
  const int most_stages = (shared_bytes_for_each(1, arch) - Schedule::ring_offset(2)) / stage_bytes;
  stages = stages.value_or(most_stages);
  require_range("tuning.stages", *stages, 2, most_stages, "shared memory holds no more");
  splits = splits.value_or(arch == Arch::sm_90a ? max_splits : 1);
  require_splits(*splits, 1, arch);
  return {spec, arch};
}

Program Self::program(const Plan& plan) {
  const Spec& spec = plan.spec;
  Config config;
  config.set("Element", spec.dtype)
      .set("Operand", spec.dtype == DType::f32 ? DType::f16 : spec.dtype)
      .set("columns", spec.columns);
  return jit::embedded_program("kjit/gram/gram.cuh", std::move(config));
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  Call call{plan, device.multiprocessors};
  call.x = static_cast<const std::byte*>(check.require("x", args.x, with_width("x", args.x, spec.columns)));
  call.rows = flatten_rows("x", args.x);
  const bool direct = spec.dtype != DType::f32 && check.aligned() && spec.columns % 8 == 0 &&
                      call.rows.stride >= spec.columns;
  call.packed =
      static_cast<float*>(check.require("packed", args.packed, {packed_elements(spec.columns)}, DType::f32));

  call.slab_rows = direct ? max_direct_rows : rows_in_slab(spec);
  if (!direct && call.rows.count > 0) {
    const int rows =
        prepared_rows(spec, static_cast<int>(std::min<std::int64_t>(call.rows.count, call.slab_rows)));
    call.workspace_bytes = prepared_stride(spec) * (sizeof(float) + std::size_t{2} * rows);
  }
  call.workspace = check.workspace(args.workspace, static_cast<std::int64_t>(call.workspace_bytes));
  return call;
}

Schedule Self::Call::schedule(int operand_rows) const {
  constexpr int least_steps = 4;
  const device::FoldedTriangle triangle{ceil_div(plan.spec.columns, device::gram_tile)};
  Schedule schedule{.groups = 2,
                    .width = device::gram_tile,
                    .stage_bytes = stage_bytes,
                    .steps = ceil_div(operand_rows, device::gram_step_rows),
                    .splits = 1,
                    .down = triangle.down(),
                    .across = device::Bands{triangle.across()}};
  schedule.splits =
      std::clamp(std::min(splits_that_fit(schedule.jobs(), multiprocessors), schedule.steps / least_steps), 1,
                 *plan.spec.tuning.splits);
  schedule.paired = plan.arch == Arch::sm_90a && schedule.jobs() > multiprocessors ? 1 : 0;
  schedule.down = ceil_div<int>(schedule.down, 1 << schedule.paired);
  fit_stages(schedule, shared_bytes_for_each(1, plan.arch), *plan.spec.tuning.stages);
  return schedule;
}

void Self::Call::enqueue(Queue& queue) const {
  const Spec& spec = plan.spec;
  auto* scales = static_cast<float*>(queue.workspace(workspace, workspace_bytes));
  for (std::int64_t first = 0; first < rows.count; first += slab_rows) {
    const auto count = static_cast<int>(std::min<std::int64_t>(slab_rows, rows.count - first));
    const std::byte* slab = x + first * rows.stride * static_cast<std::int64_t>(size_of(spec.dtype));
    device::Matrix operand{.data = slab,
                           .stride = rows.stride,
                           .rows = count,
                           .columns = spec.columns,
                           .panel_rows = device::gram_step_rows};
    if (workspace_bytes > 0) {
      const int stride = prepared_stride(spec);
      const device::GramPrepareParams prepare{slab, rows.stride, scales + stride, stride, scales, count};
      const int strips_down = spec.dtype == DType::f32 ? 1 : ceil_div(count, device::gram_strip_rows);
      queue.launch(prepare_kernel,
                   {.grid = {stride / device::gram_strip_columns, strips_down},
                    .block = device::gram_prepare_threads,
                    .dependent = true},
                   prepare);
      operand.data = prepare.prepared;
      operand.stride = operand.columns = stride;
      operand.rows = prepared_rows(spec, count);
    }
    queue.map(operand);
    const device::GramParams params{operand, schedule(operand.rows), packed, scales};
    queue.launch(product_kernel, launch_config(params.schedule, multiprocessors, plan.arch), params);
  }
}

std::vector<GramSpec::Tuning> Self::candidates() {
  return {{2, 1}, {3, 1}, {4, 1}, {6, 1}, {4, 2}, {4, 4}, {6, 8}};
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(GramSpec);
