#include "ops/experts/experts.hpp"

#include <algorithm>

#include "jit/embedded.hpp"
#include "ops/experts/route_experts.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/op_impl.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<ExpertsSpec>;
using Args = ExpertsSpec::Args;

enum KernelIndex : std::size_t {
  sort_kernel,
  sum_kernel,
  narrow_kernels,
  wide_kernels = 4,
  lone_kernel = 6,
  rounding_kernel
};

constexpr int max_picks = 1 << 24;
constexpr int narrow_width = 32;

bool rounds_x(const ExpertsSpec& spec) { return spec.activation != Activation::floating; }

/// Of a tile of two groups.
int max_width(const Self::Plan& plan) {
  const LayerTiling& tiling = plan.tiling;
  return !plan.spec.bits && tiling.arch == Arch::sm_90a ? tiling.kernels.widths[1].back()
                                                        : tiling.max_width(2);
}

/// Where a call's parts lie in its workspace.
struct Layout {
  Layout(const Self::Plan& plan, const device::Picks& picks) {
    const std::size_t count = static_cast<std::size_t>(picks.tokens) * plan.spec.top_k;
    const int between_experts =
        (device::row_alignment - 1) * std::min(static_cast<int>(count), plan.spec.experts);
    all_rows =
        static_cast<int>(count) + between_experts + picks.tile_rows;  // the last tile's loads pass its rows
    const auto take = [&](std::size_t bytes) { return std::exchange(end, end + round_up(bytes, 128)); };
    tile_count = take(sizeof(int));
    bands = take(count * sizeof(device::ExpertBand));
    rows = take(count * sizeof(int));
    sources = take(all_rows * sizeof(int));
    results = {take(2UL * all_rows * plan.spec.intermediate), take(2UL * all_rows * plan.spec.hidden)};
    if (!rounds_x(plan.spec)) return;
    rounded = take(std::max(preparation_bytes(*plan.layers[0].packed, picks.tokens),
                            preparation_bytes(*plan.layers[1].packed, all_rows)));
  }

  int all_rows;
  std::size_t end = 0;
  std::size_t tile_count;
  std::size_t bands;
  std::size_t rows;
  std::size_t sources;
  std::array<std::size_t, 2> results{};
  std::size_t rounded = 0;
};

/// Only the device knows the experts' rows, so the tiles are chosen for their mean.
device::Schedule tiles_for(const Self::Plan& plan, int tokens) {
  const Self::Spec& spec = plan.spec;
  const LayerTiling& tiling = plan.tiling;
  const int mean = ceil_div(tokens * spec.top_k, spec.experts);
  const int features = *spec.tuning.tile_features;
  const bool narrow =
      tokens == 1 || (features != 0 ? features == device::group_rows : mean <= narrow_width / 2);
  const int groups = narrow ? 1 : 2;
  const int most = *spec.tuning.tile_rows != 0 ? *spec.tuning.tile_rows : tokens;
  const int wanted = std::min({tokens, most, 2 * mean + 16, narrow ? narrow_width : max_width(plan)});

  device::Schedule schedule{.groups = groups, .splits = 1};
  for (const int width : tiling.kernels.widths.at(groups - 1)) {
    if (tiling.arch != Arch::sm_90a && width % 16 != 0) continue;
    schedule.width = width;
    const int copied = round_up(width, 8 * groups);  // loaders take so many rows at once
    schedule.stage_bytes =
        std::max(schedule.stage_bytes, round_up(tiling.kernels.stage(width).bytes(groups, copied), 1024));
    if (width >= wanted) break;
  }
  return schedule;
}

/// Gives the schedule its stages.
LaunchConfig launch_for(const Self::Plan& plan, device::Schedule& schedule, std::int64_t most_jobs,
                        int multiprocessors) {
  const Arch arch = plan.tiling.arch;
  const bool narrow = schedule.groups == 1;
  const int most_stages = *plan.spec.tuning.stages != 0 ? *plan.spec.tuning.stages : narrow ? 5 : 8;
  int residents = narrow ? plan.tiling.kernels.narrow_residents : 1;
  for (;; residents /= 2) {
    fit_stages(schedule, shared_bytes_for_each(residents, arch), most_stages);
    if (schedule.stages >= 2 || residents == 1) break;
  }
  return {.grid = std::min<std::int64_t>(most_jobs, std::int64_t{residents} * multiprocessors),
          .block = block_threads(schedule.groups, arch),
          .shared_bytes = static_cast<std::size_t>(schedule.shared_bytes()),
          .dependent = true};
}

void bind_weights(device::ExpertLayerParams& params, TensorChecker& check, const ExpertLayer& layer,
                  const PackedArrays& arrays, const ConstTensorView& bias) {
  if (const std::string name = layer.name + "_bias"; layer.plain.bias) {
    params.output.bias = check.require(name, bias, {layer.experts, layer.rows()});
    check.require_aligned(name);
    if (layer.experts > 1 && bias.strides[0] != layer.rows()) fail("{}: it must be dense", name);
  } else {
    TensorChecker::forbid(name, bias, "the spec's bias is false");
  }
  if (layer.shape) {
    params.packed = require_packed(check, *layer.shape, arrays, layer.name, layer.experts);
    return;
  }
  params.plain = require_matrix(check, layer.name, arrays.weight, layer.weight());
  TensorChecker::forbid(layer.name + "_scales", arrays.scales, "the spec has no bits");
  TensorChecker::forbid(layer.name + "_zeros", arrays.zeros, "the spec has no bits");
}

device::ExpertSumParams bind_tokens(const Self::Spec& spec, const Args& args, TensorChecker& check,
                                    int device) {
  const int tokens = TensorChecker::count("x", args.x, 0, max_picks / spec.top_k);
  const auto rows = [&](std::string_view name, const auto& view) {
    const auto checked = check.table(name, view, tokens, spec.hidden);
    check.require_aligned(name);
    return checked;
  };
  if (!args.shared) TensorChecker::forbid("shared_gate", args.shared_gate, "there is no shared");
  TensorChecker floats{device, DType::f32};
  return {.picks = {floats.index_table("chosen", args.chosen, tokens, spec.top_k), args.chosen.strides[0],
                    tokens},
          .weights = floats.table("weights", args.weights, tokens, spec.top_k),
          .residual = args.residual ? rows("residual", args.residual) : device::InputRows{},
          .shared = args.shared ? rows("shared", args.shared) : device::InputRows{},
          .shared_gate = floats.row_floats("shared_gate", args.shared_gate, tokens, 0),
          .y = rows("y", args.y)};
}

/// x becomes bytes in `memory`.
void round_rows(Queue& queue, device::ExpertLayerParams& params, void* memory) {
  device::Matrix& x = params.x[0];
  device::PrepareParams rounding{.x = x.data, .stride = x.stride, .inputs = x.columns};
  prepare_rows(queue, rounding_kernel, rounding, x.rows, x.columns, memory);
  x.data = memory;
  x.stride = x.columns /= 2;
  params.x_scales = rounding.scales;
  params.x_scales_stride = rounding.scales_stride;
}

/// A copy takes all of a tile's rows, so each width needs its own map.
void map_rows(const Queue& queue, const Self::Plan& plan, device::ExpertLayerParams& params) {
  const std::vector<int>& widths = plan.tiling.kernels.widths.at(params.schedule.groups - 1);
  for (std::size_t i = 0; i < widths.size() && widths[i] <= params.schedule.width; ++i) {
    params.x[i] = params.x[0];
    params.x[i].panel_rows = params.picks.bands != nullptr ? widths[i] / device::copies_for(widths[i]) : 1;
    queue.map(params.x[i]);
  }
}

}  // namespace

ExpertLayer::ExpertLayer(const ExpertsSpec& spec, bool is_first)
    : name{is_first ? "gate_up" : "down"},
      experts{spec.experts},
      plain{.dtype = spec.dtype,
            .in_features = is_first ? spec.hidden : spec.intermediate,
            .out_features = is_first ? spec.intermediate : spec.hidden,
            .bias = spec.bias,
            .swiglu = is_first && spec.gated && !spec.geglu,
            .geglu = is_first && spec.geglu,
            .batch_invariant = true,
            .epilogue = is_first ? spec.epilogue : ""} {
  if (!spec.bits) return;
  packed = {.dtype = spec.dtype,
            .in_features = plain.in_features,
            .out_features = plain.out_features,
            .bits = *spec.bits,
            .sparsity = spec.sparsity,
            .group_size = spec.group_size,
            .activation = spec.activation,
            .bias = spec.bias,
            .batch_invariant = true,
            .swiglu = plain.swiglu,
            .geglu = plain.geglu,
            .zero_points = spec.zero_points,
            .fp8 = spec.fp8,
            .scale_dtype = spec.scale_dtype,
            .epilogue = plain.epilogue,
            .fp4 = spec.fp4};
  packed->scale_dtype = shape.emplace(*packed).format.scale_dtype;
}

Self::Plan Self::plan(Spec spec, Arch arch) {
  resolve_snippet(spec);
  require_range("experts", spec.experts, 1, device::max_experts);
  require_range("top_k", spec.top_k, 1, warp_size);  // some picks may be of experts that are elsewhere
  for (const auto& [field, size] : {std::pair{"hidden", spec.hidden}, {"intermediate", spec.intermediate}}) {
    require_range(field, size, 8, std::min(max_features, max_picks / 2 / spec.experts));
    require_multiple(field, size, spec.bits ? 32 : 8);
  }
  if (!spec.bits && (spec.sparsity != Sparsity::none || spec.group_size != Spec{}.group_size ||
                     rounds_x(spec) || spec.zero_points || spec.fp8 || spec.fp4 || spec.scale_dtype))
    fail("bits is missing, and the spec describes packed weights");
  if (!spec.gated &&
      (spec.geglu || jit::mentions(spec.epilogue, "gate") || jit::mentions(spec.epilogue, "up")))
    fail("gated: without a gate there is no geglu, and the epilogue has value in place of gate and up");
  require_range("tuning.splits", spec.tuning.splits.value_or(0), 0, 1, "experts are never split");
  spec.tuning = LayerTiling::checked(spec.tuning, arch, true);

  const std::array layers{ExpertLayer{spec, true}, ExpertLayer{spec, false}};
  LayerTiling tiling{};
  for (const ExpertLayer& layer : layers) {
    tiling = layer.packed ? Definition<QuantLinearSpec>::plan(*layer.packed, arch).tiling
                          : Definition<LinearSpec>::plan(layer.plain, arch).tiling;
    if (layer.packed) spec.scale_dtype = layer.packed->scale_dtype;
  }
  tiling.kernels.widths[0] = list_of(device::ExpertNarrowWidths{});
  if (!spec.bits) tiling.kernels.widths[1] = list_of(device::ExpertWideWidths{});
  return {spec, layers, tiling};
}

Program Self::program(const Plan& plan) {
  const Spec& spec = plan.spec;
  const ExpertLayer& down = plan.layers[1];
  Config config = down.packed ? packed_config(*down.packed, plan.tiling.arch)
                              : epilogue_config(down.plain).set("rounded", false);
  Epilogue{Epilogue::of(plan.layers[0].plain).gate, spec.epilogue, spec.inputs, true}
      .add_to(config, "Gate")
      .set("gate_has_snippet", !spec.epilogue.empty())
      .set("has_gate", spec.gated)
      .set("is_first", false)
      .set("packed", spec.bits.has_value())
      .set("experts", spec.experts)
      .set("top_k", spec.top_k)
      .set("hidden", spec.hidden)
      .set("inputs", spec.intermediate)
      .set("max_width", max_width(plan));
  Program program = jit::embedded_program("kjit/experts/experts.cuh", std::move(config));
  if (rounds_x(spec)) program.source += "\nKJIT_PART\n#include \"../quant/activations.cuh\"\n";
  return program;
}

std::vector<std::string_view> Self::kernels_of(const Plan& plan) {
  std::vector<std::string_view> names{"experts_sort",   "experts_sum",     "experts_up",
                                      "experts_down",   "experts_up_wide", "experts_down_wide",
                                      "experts_up_lone"};
  if (rounds_x(plan.spec)) names.emplace_back("quantize_rows");
  return names;
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  Call call{.plan = plan, .sum = bind_tokens(spec, args, check, device.ordinal)};
  bind_weights(call.layers[0], check, plan.layers[0], {args.gate_up, args.gate_up_scales, args.gate_up_zeros},
               args.gate_up_bias);
  bind_weights(call.layers[1], check, plan.layers[1], {args.down, args.down_scales, args.down_zeros},
               args.down_bias);
  call.layers[0].x[0] = require_matrix(check, "x", args.x, {call.sum.picks.tokens, spec.hidden});
  if (call.layers[0].x[0].stride * call.layers[0].x[0].rows > 1LL << 35)
    fail("x: its rows must lie within 64 GiB, got a stride of {}", args.x.strides[0]);

  device::Picks& picks = call.sum.picks;
  call.layers[0].output.inputs =
      plan.binder.bind(args.inputs, device.ordinal,
                       {{"row", picks.tokens}, {"column", spec.intermediate}, {"expert", spec.experts}});
  const int count = picks.tokens * spec.top_k;
  const device::Schedule tiles = tiles_for(plan, picks.tokens);
  call.sorts = picks.tokens > 1;  // a lone token's picks are already apart
  picks.tile_rows = tiles.width;
  picks.most_tiles = call.sorts ? std::min(count, spec.experts + count / tiles.width) : count;
  for (std::size_t i = 0; i < plan.layers.size(); ++i) {
    const ExpertLayer& layer = plan.layers[i];
    device::ExpertLayerParams& params = call.layers[i];
    params.schedule = tiles;
    params.schedule.down = ceil_div(layer.rows(), tiles.groups * device::group_rows);
    params.plain.panel_rows =
        is_gated(layer.plain) ? device::group_rows / 2 : tiles.groups * device::group_rows;
    params.early_inputs = tiles.groups == 1 ? 384 : 128;
    const std::int64_t jobs = std::int64_t{picks.most_tiles} * params.schedule.down;
    if (jobs > 1 << 30) fail("x: {} tokens are too many for one call of these experts", picks.tokens);
    call.configs[i] = launch_for(plan, params.schedule, jobs, device.multiprocessors);
  }
  call.workspace_bytes = Layout{plan, picks}.end;
  call.workspace = check.workspace(args.workspace, static_cast<std::int64_t>(call.workspace_bytes));
  return call;
}

void Self::Call::enqueue(Queue& queue) {
  const Spec& spec = plan.spec;
  device::Picks& picks = sum.picks;
  if (picks.tokens == 0) return;
  const Layout layout{plan, picks};
  auto* memory = static_cast<unsigned char*>(queue.workspace(workspace, workspace_bytes));
  const int count = picks.tokens * spec.top_k;
  if (sorts) {
    picks.tile_count = reinterpret_cast<int*>(memory + layout.tile_count);
    picks.bands = reinterpret_cast<device::ExpertBand*>(memory + layout.bands);
    picks.rows = reinterpret_cast<int*>(memory + layout.rows);
    picks.sources = reinterpret_cast<int*>(memory + layout.sources);
    const int blocks = std::min(ceil_div<int>(count, device::sort_threads), 32);
    queue.launch(sort_kernel, {.grid = blocks, .block = device::sort_threads, .dependent = true}, picks);
  }

  layers[1].x[0] = {.data = memory + layout.results[0],
                    .stride = spec.intermediate,
                    .rows = layout.all_rows,
                    .columns = spec.intermediate};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const int features = plan.layers[i].plain.out_features;
    device::ExpertLayerParams& params = layers[i];
    params.picks = picks;
    params.output.y_stride = params.output.features = features;
    params.output.y = memory + layout.results[i];
    if (rounds_x(spec)) round_rows(queue, params, memory + layout.rounded);
    if (!spec.bits) queue.map(params.plain);
    const bool gathers = i == 0 && sorts;
    if (!gathers) map_rows(queue, plan, params);
    const std::size_t kernel = (params.schedule.groups == 1 ? narrow_kernels : wide_kernels) + i;
    queue.launch(i == 0 && !sorts ? lone_kernel : kernel, configs[i], params);
  }

  sum.outputs = memory + layout.results[1];
  queue.launch(sum_kernel,
               {.grid = {picks.tokens, ceil_div<int>(spec.hidden / 8, device::sum_threads)},
                .block = device::sum_threads,
                .dependent = true},
               sum);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(ExpertsSpec);
