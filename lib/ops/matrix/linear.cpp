#include "ops/matrix/linear.hpp"

#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<LinearSpec>;

/// A snippet does without, so that it compiles sooner.
bool has_tall_kernel(const LinearSpec& spec, Arch arch) {
  return arch == Arch::sm_90a && spec.epilogue.empty();
}

LayerKernels layer_kernels(const LinearSpec& spec, Arch arch) {
  return {.widths = {list_of(device::NarrowWidths{}), list_of(device::WideWidths{} + device::WidestWidths{}),
                     has_tall_kernel(spec, arch) ? list_of(device::TallWidths{}) : std::vector<int>{}},
          .stage =
              [arch](int width) {
                const int depth = device::linear_depth(width, arch == Arch::sm_90a);
                return device::StageContents{depth, depth * device::panel_columns,
                                             depth * device::group_rows * device::panel_row_bytes};
              },
          .refill_nanoseconds = 1300,
          .least_hiding_width = spec.bf12 ? 176 : 0};
}

bool may_alternate(const Self::Plan& plan) {
  constexpr int most_inputs =
      1536;  // with more, the epilogue is too short to pay for reading x twice as often
  return plan.tiling.arch == Arch::sm_90a && !plan.spec.epilogue.empty() &&
         plan.spec.in_features <= most_inputs;
}

/// Each group gets tiles of its own, which are half as high.
device::Schedule alternating(const LayerTiling& tiling, device::Schedule schedule) {
  schedule.stage_bytes = round_up(tiling.kernels.stage(schedule.width).bytes(1, schedule.width), 1024);
  schedule.down = ceil_div<int>(tiling.weight_rows, device::group_rows << schedule.paired);
  fit_stages(schedule, shared_bytes_for_each(1, tiling.arch),
             *tiling.tuning.stages != 0 ? *tiling.tuning.stages : 8);
  return schedule;
}

device::Matrix require_weight(TensorChecker check, const Self::Plan& plan, const ConstTensorView& weight) {
  const int rows = plan.tiling.weight_rows;
  if (!plan.spec.bf12) return require_matrix(check, "weight", weight, {rows, plan.spec.in_features});
  check = check.with_dtype(DType::i32);
  device::Matrix words = require_matrix(check, "weight", weight, bf12_shape(rows, plan.spec.in_features));
  words.stride *= 2;
  words.columns = plan.spec.in_features / device::Bf12::inputs * device::Bf12::bytes / 2;
  return words;
}

void map_bf12(const Queue& queue, device::LinearParams& params) {
  device::Matrix& weight = params.weight;
  const auto map = [&](device::TensorMap& to, int offset, int unit_bytes) {
    const int units = 2 * weight.columns / device::Bf12::bytes;
    queue.map(to, static_cast<const std::byte*>(weight.data) + offset,
              std::array{MappedAxis{units * unit_bytes / 8, 1, unit_bytes / 8},
                         MappedAxis{weight.rows, weight.stride / 4, weight.panel_rows}},
              detail::MappedAs::double_words);
  };
  map(weight.tensor_map, 0, device::Bf12::bytes);
  map(params.headers, 2 * weight.columns, device::Bf12::header_bytes);
}

}  // namespace

Self::Plan Self::plan(Spec spec, Arch arch) {
  require_dtype("dtype", spec.dtype, {DType::bf16, DType::f16});
  resolve_snippet(spec);
  resolve_epilogue(spec);
  require_range("in_features", spec.in_features, 8, max_features);
  require_multiple("in_features", spec.in_features, 8);
  require_range("out_features", spec.out_features, 8, max_features);
  require_multiple("out_features", spec.out_features, 8);
  if (spec.bf12) {
    blaming("with bf12", [&] {
      require_dtype("dtype", spec.dtype, {DType::bf16});
      require_multiple("in_features", spec.in_features, device::Bf12::inputs);
      require_multiple("out_features", spec.out_features, device::Bf12::rows);
    });
  }
  spec.tuning =
      LayerTiling::checked(spec.tuning, arch, spec.batch_invariant, has_tall_kernel(spec, arch) ? 3 : 2);
  return {spec,
          {arch, spec.tuning, spec.out_features * (is_gated(spec) ? 2 : 1), spec.in_features,
           layer_kernels(spec, arch)}};
}

Program Self::program(const Plan& plan) {
  Program program =
      jit::embedded_program("kjit/matrix/linear.cuh", epilogue_config(plan.spec).set("bf12", plan.spec.bf12));
  if (may_alternate(plan)) program.source += "\nKJIT_PART\n#include \"linear_alternating.cuh\"\n";
  if (has_tall_kernel(plan.spec, plan.tiling.arch))
    program.source += "\nKJIT_PART\n#include \"linear_tall.cuh\"\n";
  return program;
}

std::vector<std::string_view> Self::kernels_of(const Plan& plan) {
  if (may_alternate(plan)) return {name, "linear_wide", "linear_widest", "linear_alternating"};
  if (has_tall_kernel(plan.spec, plan.tiling.arch))
    return {name, "linear_wide", "linear_widest", "linear_tall"};
  if (plan.tiling.arch == Arch::sm_90a) return {name, "linear_wide", "linear_widest"};
  return {name, "linear_wide"};
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  device::LinearParams params{};
  params.x = require_matrix(check, "x", args.x, with_width("x", args.x, spec.in_features));
  params.weight = require_weight(check, plan, args.weight);
  params.output = require_output(check, plan, args);

  auto [schedule, config] = plan.tiling.choose(params.x.rows, device.multiprocessors);
  const bool alternates = may_alternate(plan) && schedule.width > 128 && schedule.splits == 1 &&
                          schedule.blocks() > device.multiprocessors;
  if (alternates) {
    schedule = alternating(plan.tiling, schedule);
    config = launch_config(schedule, device.multiprocessors, plan.tiling.arch);
  }
  params.schedule = schedule;
  const bool waits_for_weights = schedule.across.tiles <= 2 && schedule.width <= 128;
  params.early_panels = !waits_for_weights ? 0 : schedule.width <= 32 ? 8 : 4;
  params.x.panel_rows = schedule.span;
  params.weight.panel_rows =
      is_gated(spec) ? device::group_rows / 2 : (alternates ? 1 : schedule.groups) * device::group_rows;
  if (spec.bf12) params.weight.panel_rows /= device::Bf12::rows;
  return {alternates || schedule.groups == 3 ? 3U
          : schedule.groups == 1             ? 0U
          : schedule.width <= 128            ? 1U
                                             : 2U,
          config, params, spec.bf12};
}

void Self::Call::enqueue(Queue& queue) {
  if (params.x.rows == 0) return;
  bf12 ? map_bf12(queue, params) : queue.map(params.weight);
  queue.map(params.x);
  queue.launch(kernel, config, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(LinearSpec);
