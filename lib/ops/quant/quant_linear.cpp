#include "ops/quant/quant_linear.hpp"

#include <algorithm>

#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/quant/known_format.hpp"
#include "ops/quant/rounded_rows.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<QuantLinearSpec>;

constexpr int max_integer_inputs = 1 << 17;
constexpr int block_features = device::Fp8BlockStage::tiles * int{device::group_rows};

bool may_prepare(const QuantLinearSpec& spec) { return is_rounded(spec) || spec.reordered; }
bool has_rounded_groups(const QuantLinearSpec& spec) { return is_rounded(spec) && spec.group_size != 0; }

/// Its sums have another order than the other kernels', which a split may have too.
bool has_block_kernel(const QuantLinearSpec& spec, Arch arch) {
  return has_rounded_groups(spec) && arch == Arch::sm_90a && spec.tensor_cores && !spec.batch_invariant;
}

bool has_widest_kernel(const QuantLinearSpec& spec, Arch arch) {
  return !has_rounded_groups(spec) && arch == Arch::sm_90a && spec.tensor_cores;
}

/// Two blocks take the same weights, for tokens of their own.
device::Schedule block_schedule(const PackedShape& shape, int rows) {
  using At = device::Fp8BlockStage;
  return {.groups = 2,
          .width = block_features,
          .stages = 4,
          .stage_bytes = round_up<int>(At::end, 1024),
          .steps = shape.groups(),
          .splits = 1,
          .paired = 1,
          .down = ceil_div(std::max(rows, 1), 2 * At::tokens),
          .across = device::Bands{ceil_div<int>(shape.tiles(), At::tiles)},
          .span = At::tokens};
}

bool takes_block_kernel(const Self::Plan& plan, const device::Schedule& usual, int rows,
                        int multiprocessors) {
  if (!has_block_kernel(plan.spec, plan.tiling.arch)) return false;
  if (const int features = *plan.spec.tuning.tile_features; features != 0) return features == block_features;
  const int waves = ceil_div(block_schedule(plan.shape, rows).blocks(), multiprocessors);
  const double nanoseconds = waves * (720.0 * plan.shape.groups() + 3000);  // fitted to an H100
  return nanoseconds < plan.tiling.estimate_nanoseconds(usual, multiprocessors);
}

LayerKernels layer_kernels(const QuantLinearSpec& spec, device::WeightLayout layout, Arch arch) {
  constexpr device::QuantWideWidths wide;
  const bool groups = has_rounded_groups(spec);
  return {.widths = {list_of(device::QuantNarrowWidths{} + device::QuantMiddleWidths{}),
                     groups ? list_of(wide) : list_of(wide + device::QuantWidestWidths{})},
          .stage =
              [=, rounded = is_rounded(spec)](int width) {
                return device::QuantStage{layout, rounded, width, arch == Arch::sm_90a}.contents;
              },
          .column_nanoseconds = layout.sparse ? 0.7
                                : groups      ? 2.0
                                              : 1.25,
          .unpack_nanoseconds = layout.sparse ? 80.0 : 110.0,
          .load_rate = 18000,
          .narrow_stages = 6,
          .narrow_residents = arch == Arch::sm_90a ? 4 : 2,
          .least_paired_width = 128,
          .span_multiple = groups ? 4 : 1,
          .least_groups = groups ? 2 : 1};
}

void require_activation(const QuantLinearSpec& spec) {
  if (!is_rounded(spec)) {
    if (spec.dtype == DType::f16 && spec.scale_dtype && spec.group_size != 0)
      fail("scale_dtype: with groups and float activations, f16 takes only its own");
    return;
  }
  if (spec.fp4) fail("activation: FP4 weights take float ones");
  if (is_integer(type_of(spec)) == (spec.activation == Activation::fp8))
    fail("activation: fp8 goes with FP8 weights, and int8 and int4 with integer ones");
  if (spec.reordered) fail("reordered: it needs float activations");
  if (spec.activation == Activation::fp8) return;
  if (spec.group_size != 0)
    fail("group_size: integer activations need 0, one scale a row; got {}", spec.group_size);
  if (spec.zero_points) fail("zero_points: they need float activations");
  if (spec.activation == Activation::int4 && spec.bits != 4)
    fail("bits: int4 activations need 4, got {}", spec.bits);
  require_range("in_features", spec.in_features, 32, max_integer_inputs, "more could overflow an int32 sum");
}

/// Gives the call its x, and whatever must first be done to that.
void bind_x(Self::Call& call, const QuantLinearSpec::Args& args, int device) {
  const QuantLinearSpec& spec = call.spec;
  const bool ready = spec.activation == Activation::fp8 && args.x.dtype == DType::e4m3;
  TensorChecker check{device, ready ? DType::e4m3 : spec.dtype};
  device::Matrix& x = call.params.x =
      require_matrix(check, "x", args.x, with_width("x", args.x, spec.in_features));
  call.preparation = {.x = x.data, .stride = x.stride, .inputs = x.columns};
  if (ready) {
    require_row_scales(check, "x_scales", args.x_scales, {x.rows, x.columns, spec.group_size});
    call.params.x_scales = static_cast<const float*>(args.x_scales.data);
    call.params.x_scales_stride = args.x_scales.strides[0];
    x.stride /= 2;
    x.columns /= 2;
  } else {
    TensorChecker::forbid("x_scales", args.x_scales, "x is not e4m3");
    call.workspace_bytes = preparation_bytes(spec, x.rows);
  }
  call.workspace = check.workspace(args.workspace, static_cast<std::int64_t>(call.workspace_bytes));
  call.preparation.order = static_cast<const int*>(TensorChecker{device, DType::i32}.weight(
      "order", args.order, spec.in_features, spec.reordered, "the spec is not reordered"));
  call.preparation.fixed_scale = static_cast<const float*>(TensorChecker{device, DType::f32}.weight(
      "input_scale", args.input_scale, 1,
      args.input_scale && is_rounded(spec) && !ready && spec.group_size == 0,
      "the call does not round whole rows of x"));
}

}  // namespace

device::PackedOperand require_packed(TensorChecker& check, const PackedShape& shape,
                                     const PackedArrays& arrays, const std::string& name,
                                     std::optional<int> stack) {
  const auto tiles = [&](std::string_view its_name, const ConstTensorView& view, const Dims& own,
                         DType dtype) {
    const void* data = check.require(its_name, view, stack ? Dims{*stack, own[0], own[1]} : own, dtype);
    check.require_aligned(its_name);
    return std::pair{static_cast<const unsigned char*>(data),
                     flatten_rows(its_name, view).stride * static_cast<std::int64_t>(size_of(dtype))};
  };
  require_format(name, arrays.weight, shape);
  const std::string prefix = stack ? name + "_" : "";
  device::PackedOperand operand{.tiles = shape.tiles(), .inputs = shape.inputs};
  std::tie(operand.words, operand.words_stride) = tiles(name, arrays.weight, shape.weight(), DType::i32);
  std::tie(operand.scales, operand.scales_stride) =
      tiles(prefix + "scales", arrays.scales, shape.scales(), shape.scale_dtype());
  if (shape.layout.zero_points) {
    std::tie(operand.zeros, operand.zeros_stride) =
        tiles(prefix + "zeros", arrays.zeros, shape.zeros(), DType::i8);
  } else {
    TensorChecker::forbid(prefix + "zeros", arrays.zeros, "the spec's zero_points is false");
  }
  return operand;
}

Config packed_config(const QuantLinearSpec& spec, Arch arch) {
  // Later chips only emulate the s4 instruction, so there the same integers take the s8 one.
  const bool has_s4 = arch == Arch::sm_80 || arch == Arch::sm_86 || arch == Arch::sm_89;
  Config config = epilogue_config(spec);
  PackedShape{spec}.configure(config);
  return config.set("Sum", is_integer(spec) ? DType::i32 : DType::f32)
      .set("rounded", is_rounded(spec))
      .set("integer", is_integer(spec))
      .set("s4", spec.activation == Activation::int4 && has_s4)
      .set("largest_activation", largest_activation(spec.activation));
}

void prepare_rows(Queue& queue, std::size_t kernel, device::PrepareParams& params, int rows, int row_bytes,
                  void* memory) {
  params.prepared = memory;
  params.scales = reinterpret_cast<float*>(static_cast<std::byte*>(memory) + std::int64_t{rows} * row_bytes);
  params.scales_stride = round_up(rows, 4);
  const int threads = std::min<int>(round_up(params.inputs / device::quantize_piece, warp_size),
                                    device::max_quantize_threads);
  queue.launch(kernel, {.grid = rows, .block = threads, .dependent = true}, params);
}

std::size_t preparation_bytes(const QuantLinearSpec& spec, std::int64_t rows) {
  if (!is_rounded(spec)) return spec.reordered ? 2 * rows * spec.in_features : 0;
  const std::int64_t scales =
      spec.group_size == 0 ? rows : RoundedRows{rows, spec.in_features, spec.group_size}.scales().elements();
  return rows * spec.in_features + scales * sizeof(float);
}

Self::Plan Self::plan(Spec spec, Arch arch) {
  resolve_snippet(spec);
  const PackedShape shape{spec};
  spec.scale_dtype = shape.format.scale_dtype;
  require_activation(spec);
  if (!spec.tensor_cores) {
    require_dtype("output_dtype", spec.output_dtype.value_or(DType::f32), {DType::f32});
    spec.output_dtype = DType::f32;
  }
  resolve_epilogue(spec);
  if (spec.residual || is_gated(spec)) require_multiple("out_features", spec.out_features, 8);
  TileTuning tuning = spec.tuning;
  const bool only_blocks = tuning.tile_features == block_features && has_block_kernel(spec, arch);
  if (only_blocks) tuning.tile_features.reset();
  spec.tuning = tuning = LayerTiling::checked(tuning, arch, spec.batch_invariant && !is_integer(spec));
  if (only_blocks) spec.tuning.tile_features = block_features;
  return {
      spec, shape, {arch, tuning, shape.rows(), spec.in_features, layer_kernels(spec, shape.layout, arch)}};
}

Program Self::program(const Plan& plan) {
  const Spec& spec = plan.spec;
  const Arch arch = plan.tiling.arch;
  Config config = packed_config(spec, arch).set("ragged", spec.out_features % 8 != 0);
  Program program = jit::embedded_program(
      spec.tensor_cores ? "kjit/quant/quant_linear.cuh" : "kjit/quant/quant_linear_plain.cuh",
      std::move(config));
  if (may_prepare(spec) && spec.tensor_cores) program.source += "\nKJIT_PART\n";
  if (may_prepare(spec)) program.source += "#include \"activations.cuh\"\n";
  if (has_block_kernel(spec, arch)) program.source += "#include \"fp8_blocks.cuh\"\n";
  if (has_widest_kernel(spec, arch)) program.source += "\nKJIT_PART\n#include \"widest.cuh\"\n";
  return program;
}

std::vector<std::string_view> Self::kernels_of(const Plan& plan) {
  using Names = std::vector<std::string_view>;
  Names names = plan.spec.tensor_cores ? Names{name, "quant_linear_middle", "quant_linear_wide"}
                                       : Names{"quant_linear_plain"};
  if (may_prepare(plan.spec)) names.insert(names.begin(), "quantize_rows");
  if (has_block_kernel(plan.spec, plan.tiling.arch)) names.emplace_back("quant_linear_blocks");
  if (has_widest_kernel(plan.spec, plan.tiling.arch)) names.emplace_back("quant_linear_widest");
  return names;
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  Call call{spec, may_prepare(spec) ? 1U : 0U};
  device::QuantLinearParams& params = call.params;
  bind_x(call, args, device.ordinal);
  params.weight = require_packed(check, plan.shape, {args.weight, args.scales, args.zeros});
  params.output = require_output(check, plan, args);

  if (!spec.tensor_cores) {
    call.config = {.grid = std::int64_t{ceil_div<int>(spec.out_features, device::plain_warps)} *
                           ceil_div<int>(params.x.rows, device::plain_tokens),
                   .block = device::plain_warps * warp_size};
    return call;
  }
  const auto [schedule, config] = plan.tiling.choose(params.x.rows, device.multiprocessors);
  if (takes_block_kernel(plan, schedule, params.x.rows, device.multiprocessors)) {
    params.schedule = block_schedule(plan.shape, params.x.rows);
    params.x.panel_rows = params.schedule.span;
    call.kernel += 3;
    call.config = launch_config(params.schedule, device.multiprocessors, Arch::sm_90a);
    return call;
  }
  call.kernel += schedule.width > 128 ? 3 : schedule.groups == 2 ? 2 : schedule.width > 32 ? 1 : 0;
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
  if (workspace_bytes > 0) {
    x.stride = x.columns /= is_rounded(spec) ? 2 : 1;
    prepare_rows(queue, 0, preparation, x.rows, 2 * x.columns, queue.workspace(workspace, workspace_bytes));
    x.data = preparation.prepared;
    params.x_scales = preparation.scales;
    params.x_scales_stride = preparation.scales_stride;
  }
  if (spec.tensor_cores) queue.map(x);
  queue.launch(kernel, config, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(QuantLinearSpec);
