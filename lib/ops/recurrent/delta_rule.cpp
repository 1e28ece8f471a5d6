#include "ops/recurrent/delta_rule.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<DeltaRuleSpec>;

enum KernelIndex : std::size_t { steps_kernel, many_steps_kernel, prepare_kernel, scan_kernel };

/// The more of a row that a block takes, the better for memory. Their copy, and one of padding, must fit 48
/// KiB.
int strips_per_block(const Self::Spec& spec) {
  return std::gcd(spec.value_dim / device::delta_step_columns, spec.key_dim <= 128 ? 8 : 4);
}

/// The kernel checks this against its own layout.
int scan_bytes(int key_dim, int stages, int warps) {
  using device::DeltaChunk;
  constexpr int chunk = device::recurrent_chunk;
  constexpr int columns = device::delta_scan_columns;
  const auto tile = [](int rows, int width) { return rows * (2 * width + 16); };
  const int stage = 2 * tile(chunk, key_dim) + tile(chunk, columns) +
                    tile(DeltaChunk::matrices * chunk, chunk) + tile(1, sizeof(DeltaChunk::Factors) / 2);
  return stages * stage + 2 * warps * chunk * columns * int{sizeof(float)};
}

}  // namespace

Self::Plan Self::plan(Spec spec, Arch arch) {
  require_dtype("dtype", spec.dtype, {DType::bf16});
  require_groups("value_heads", spec.value_heads, "key_heads", spec.key_heads);
  require_range("key_dim", spec.key_dim, 16, 256);
  require_multiple("key_dim", spec.key_dim, 16);
  require_range("value_dim", spec.value_dim, 16, 1024);
  require_multiple("value_dim", spec.value_dim, 16);
  const auto fits = [&](int stages, int warps) {
    return scan_bytes(spec.key_dim, stages, warps) <= shared_bytes_for_each(1, arch);
  };
  const int threads = resolve(spec.tuning, fits(2, 4) ? 4 : 1);
  const int warps = *spec.tuning.warps;
  if (!fits(2, warps)) fail("tuning.warps: {} do not fit the shared memory of {}", warps, to_string(arch));
  const int stages = fits(3, warps) ? 3 : 2;
  return {spec, arch, threads, stages, scan_bytes(spec.key_dim, stages, warps)};
}

Program Self::program(const Plan& plan) {
  return program_of(plan.spec, "recurrent/delta_rule.cuh",
                    Config{}
                        .set("query_scale", static_cast<float>(1 / std::sqrt(plan.spec.key_dim)))
                        .set("strips", strips_per_block(plan.spec))
                        .set("stages", plan.stages)
                        .set("shared_bytes", plan.shared_bytes));
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  const int tokens = TensorChecker::count("query", args.query, 0, max_tokens);
  device::DeltaRuleParams params{};
  params.query = check.aligned_heads("query", args.query, tokens, spec.key_heads, spec.key_dim);
  params.key = check.aligned_heads("key", args.key, tokens, spec.key_heads, spec.key_dim);
  params.value = check.aligned_heads("value", args.value, tokens, spec.value_heads, spec.value_dim);
  params.output = check.aligned_heads("output", args.output, tokens, spec.value_heads, spec.value_dim);
  params.a = check.rows("a", args.a, {tokens, spec.value_heads});
  params.b = check.rows("b", args.b, {tokens, spec.value_heads});

  TensorChecker floats{device.ordinal, DType::f32};
  params.batch = bind_sequences(floats, SequenceArgs::of(args), tokens,
                                {spec.value_heads, spec.key_dim, spec.value_dim});
  params.a_log = static_cast<const float*>(floats.require("a_log", args.a_log, {spec.value_heads}));
  params.dt_bias = static_cast<const float*>(floats.require("dt_bias", args.dt_bias, {spec.value_heads}));

  // Each sequence with enough tokens for a chunk may end in a short one.
  const int chunked = std::min(params.batch.ragged.sequences, tokens / (device::most_single_steps + 1));
  const int short_chunks = spec.batch_invariant ? 0 : chunked;
  params.most_chunks =
      chunked == 0 ? 0 : (tokens + short_chunks * (device::recurrent_chunk - 1)) / device::recurrent_chunk;
  const std::size_t bytes = sizeof(device::DeltaChunk) * params.most_chunks * spec.value_heads;
  params.chunks =
      static_cast<device::DeltaChunk*>(check.workspace(args.workspace, static_cast<std::int64_t>(bytes)));
  return {plan, params, bytes, device.multiprocessors};
}

void Self::Call::enqueue(Queue& queue) {
  const Spec& spec = plan.spec;
  const int sequences = params.batch.ragged.sequences;
  const int tokens = params.batch.ragged.tokens;
  if (params.most_chunks > 0) {
    params.chunks = static_cast<device::DeltaChunk*>(queue.workspace(params.chunks, workspace_bytes));
    queue.launch(
        prepare_kernel,
        {.grid = std::int64_t{params.most_chunks} * spec.value_heads, .block = warp_size, .dependent = true},
        params);

    const int blocks = spec.value_dim / device::delta_scan_columns * spec.value_heads;
    const int rows = std::clamp(2 * multiprocessors / blocks, 1, sequences);
    // Blocks that start early go wherever there is room, so asking for half of it keeps them one to a
    // multiprocessor.
    const int least_bytes = blocks * rows <= multiprocessors ? shared_bytes_for_each(2, plan.arch) + 1024 : 0;
    queue.launch(scan_kernel,
                 {.grid = {blocks, rows},
                  .block = plan.threads,
                  .shared_bytes = static_cast<std::size_t>(std::max(plan.shared_bytes, least_bytes)),
                  .dependent = true},
                 params);
  }
  const bool all_in_chunks = device::chunked_tokens(tokens, spec.batch_invariant) == tokens;
  if (tokens == 0 || (all_in_chunks && !params.batch.is_on_device())) return;
  const int strips = spec.value_dim / device::delta_step_columns * spec.value_heads;
  const bool many = std::int64_t{strips} * sequences > 16 * multiprocessors;
  const int warps = many ? strips_per_block(spec) : 1;
  queue.launch(many ? many_steps_kernel : steps_kernel,
               {.grid = {strips / warps, sequences}, .block = warps * warp_size, .dependent = true}, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(DeltaRuleSpec);
