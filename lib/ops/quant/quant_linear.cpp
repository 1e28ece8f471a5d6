#include "ops/quant/quant_linear.hpp"

#include <algorithm>

#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/spec_checks.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<QuantLinearSpec>;

constexpr int max_integer_inputs = 1 << 17;

LayerKernels layer_kernels(device::WeightLayout layout, bool integer, Arch arch) {
  std::vector<int> one_group = list_of(device::QuantNarrowWidths{});
  for (const int width : list_of(device::QuantMiddleWidths{})) one_group.push_back(width);
  return {.widths = {one_group, list_of(device::QuantWideWidths{})},
          .stage =
              [=](int width) {
                return device::QuantStage{layout, integer, width, arch == Arch::sm_90a}.contents;
              },
          .column_nanoseconds = layout.sparse ? 0.7 : 1.25,
          .unpack_nanoseconds = layout.sparse ? 80.0 : 110.0,
          .load_rate = 18000,
          .narrow_stages = 6,
          .narrow_residents = arch == Arch::sm_90a ? 4 : 2,
          .least_paired_width = 128};
}

void require_activation(const QuantLinearSpec& spec) {
  if (spec.activation == Activation::floating) return;
  if (spec.group_size != 0)
    fail("group_size: integer activations need 0, one scale a row; got {}", spec.group_size);
  if (spec.activation == Activation::int4 && spec.bits != 4)
    fail("bits: int4 activations need 4, got {}", spec.bits);
  require_range("in_features", spec.in_features, 32, max_integer_inputs, "more could overflow an int32 sum");
}

device::PackedOperand require_packed(TensorChecker& check, const PackedShape& shape,
                                     const QuantLinearSpec::Args& args) {
  const void* words = check.require("weight", args.weight, shape.weight(), DType::i32);
  check.require_aligned("weight");
  const void* scales = check.require("scales", args.scales, shape.scales());
  check.require_aligned("scales");
  return {static_cast<const unsigned*>(words),
          args.weight.strides[0],
          static_cast<const unsigned short*>(scales),
          args.scales.strides[0],
          shape.tiles(),
          shape.inputs};
}

}  // namespace

Self::Plan Self::plan(Spec spec, Arch arch) {
  const PackedShape shape{spec};
  require_activation(spec);
  if (!spec.tensor_cores) {
    require_dtype("output_dtype", spec.output_dtype.value_or(DType::f32), {DType::f32});
    spec.output_dtype = DType::f32;
  }
  if (spec.output_dtype == spec.dtype) spec.output_dtype.reset();
  if (spec.output_dtype) require_dtype("output_dtype", *spec.output_dtype, {spec.dtype, DType::f32});
  spec.tuning = LayerTiling::checked(spec.tuning, arch,
                                     spec.batch_invariant && spec.activation == Activation::floating);
  return {spec,
          shape,
          {arch, spec.tuning, spec.out_features, spec.in_features,
           layer_kernels(shape.layout, spec.activation != Activation::floating, arch)}};
}

Program Self::program(const Plan& plan) {
  const Spec& spec = plan.spec;
  const Arch arch = plan.tiling.arch;
  // Later chips only emulate the s4 instruction, so there the same integers take the s8 one.
  const bool has_s4 = arch == Arch::sm_80 || arch == Arch::sm_86 || arch == Arch::sm_89;
  Config config;
  config.set("Element", spec.dtype)
      .set("Output", spec.output_dtype.value_or(spec.dtype))
      .set("Sum", plan.integer() ? DType::i32 : DType::f32)
      .set("bits", spec.bits)
      .set("sparse", plan.shape.layout.sparse)
      .set("group_size", spec.group_size)
      .set("integer", plan.integer())
      .set("s4", spec.activation == Activation::int4 && has_s4)
      .set("largest_activation", largest_activation(spec.activation))
      .set("ragged", spec.out_features % 8 != 0)
      .set("bias", spec.bias)
      .set("residual", false)
      .set("gated", false)
      .set("gelu", false)
      .set("max_width", plan.tiling.max_width(2));
  Program program = jit::embedded_program(
      spec.tensor_cores ? "kjit/quant/quant_linear.cuh" : "kjit/quant/quant_linear_plain.cuh",
      std::move(config));
  if (plan.integer()) program.source += "\n#include \"activations.cuh\"\n";
  return program;
}

std::vector<std::string_view> Self::kernels_of(const Plan& plan) {
  using Names = std::vector<std::string_view>;
  Names names = plan.spec.tensor_cores ? Names{name, "quant_linear_middle", "quant_linear_wide"}
                                       : Names{"quant_linear_plain"};
  if (plan.integer()) names.insert(names.begin(), "quantize_rows");
  return names;
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  Call call{plan.integer(), spec.tensor_cores, plan.integer() ? 1U : 0U};
  device::QuantLinearParams& params = call.params;
  params.x = require_matrix(check, "x", args.x, with_width("x", args.x, spec.in_features));
  params.weight = require_packed(check, plan.shape, args);
  params.output = require_output(check, spec, args, spec.out_features);

  const auto rows = static_cast<std::size_t>(params.x.rows);
  if (call.integer) call.workspace_bytes = rows * (spec.in_features + sizeof(float));
  call.workspace = check.workspace(args.workspace, static_cast<std::int64_t>(call.workspace_bytes));

  if (!spec.tensor_cores) {
    call.config = {.grid = std::int64_t{ceil_div<int>(spec.out_features, device::plain_warps)} *
                           ceil_div<int>(params.x.rows, device::plain_tokens),
                   .block = device::plain_warps * warp_size};
    return call;
  }
  const auto [schedule, config] = plan.tiling.choose(params.x.rows, device.multiprocessors);
  call.kernel += schedule.groups == 2 ? 2 : schedule.width > 32 ? 1 : 0;
  call.config = config;
  params.schedule = schedule;
  // More would hold up the previous kernel's own loads.
  const bool narrow_wave = schedule.width <= 32 && schedule.blocks() <= device.multiprocessors;
  params.early_inputs = narrow_wave ? 1024 : schedule.width <= 128 ? 256 : 0;
  params.x.panel_rows = schedule.span;
  return call;
}

void Self::Call::enqueue(Queue& queue) {
  device::Matrix& x = params.x;
  if (x.rows == 0) return;
  if (integer) {
    auto* integers = static_cast<std::byte*>(queue.workspace(workspace, workspace_bytes));
    auto* scales = reinterpret_cast<float*>(integers + std::int64_t{x.rows} * x.columns);
    const int threads =
        std::min<int>(round_up(x.columns / device::quantize_piece, warp_size), device::max_quantize_threads);
    queue.launch(0, {.grid = x.rows, .block = threads, .dependent = true},
                 device::QuantizeParams{x.data, x.stride, integers, scales, x.columns});
    x.data = integers;
    x.stride = x.columns /= 2;
    params.token_scales = scales;
  }
  if (tensor_cores) queue.map(x);
  queue.launch(kernel, config, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(QuantLinearSpec);
