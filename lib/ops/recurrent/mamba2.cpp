#include "ops/recurrent/mamba2.hpp"

#include <algorithm>
#include <numeric>

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<Mamba2Spec>;

Self::Plan Self::plan(Spec spec, Arch /*arch*/) {
  require_dtype("dtype", spec.dtype, {DType::bf16});
  require_groups("heads", spec.heads, "groups", spec.groups);
  require_range("head_dim", spec.head_dim, 16, 1024);
  require_multiple("head_dim", spec.head_dim, 16);
  require_range("state_dim", spec.state_dim, 16, 256);
  require_multiple("state_dim", spec.state_dim, 16);
  const int threads = resolve(spec.tuning, 4);
  const int warps = std::gcd(spec.head_dim / device::mamba_scan_rows, 4);
  const auto tile = [](int width) { return device::recurrent_chunk * (2 * width + 16); };
  return {spec, threads, warps, 2 * (2 * tile(spec.state_dim) + tile(warps * device::mamba_scan_rows))};
}

Program Self::program(const Plan& plan) {
  return program_of(plan.spec, "recurrent/mamba2.cuh",
                    Config{}.set("scan_warps", plan.scan_warps).set("shared_bytes", plan.shared_bytes));
}

Self::Call Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  const Spec& spec = plan.spec;
  TensorChecker check{device.ordinal, spec.dtype};
  TensorChecker floats{device.ordinal, DType::f32};
  const int tokens = TensorChecker::count("x", args.x, 0, max_tokens);
  const auto of_heads = [&](std::string_view argument, const ConstTensorView& view) {
    return static_cast<const float*>(floats.require(argument, view, {spec.heads}));
  };
  return {
      plan,
      {check.aligned_heads("x", args.x, tokens, spec.heads, spec.head_dim),
       check.aligned_heads("b", args.b, tokens, spec.groups, spec.state_dim),
       check.aligned_heads("c", args.c, tokens, spec.groups, spec.state_dim),
       TensorChecker{check}.rows("dt", args.dt, {tokens, spec.heads}), of_heads("a_log", args.a_log),
       of_heads("dt_bias", args.dt_bias), of_heads("d", args.d),
       check.aligned_heads("y", args.y, tokens, spec.heads, spec.head_dim),
       bind_sequences(floats, SequenceArgs::of(args), tokens, {spec.heads, spec.head_dim, spec.state_dim})},
      device.multiprocessors};
}

void Self::Call::enqueue(Queue& queue) {
  enum KernelIndex : std::size_t { steps_kernel, scan_kernel };
  const Spec& spec = plan.spec;
  const auto [offsets, sequences, tokens] = params.batch.ragged;
  if (tokens == 0 || sequences == 0) return;
  const int rows = spec.heads * spec.head_dim;
  const int chunked = device::chunked_tokens(tokens, spec.batch_invariant);
  if (chunked > 0) {
    const int blocks = rows / (plan.scan_warps * device::mamba_scan_rows);
    queue.launch(scan_kernel,
                 {.grid = {blocks, std::clamp(3 * multiprocessors / blocks, 1, sequences)},
                  .block = plan.scan_warps * warp_size,
                  .shared_bytes = static_cast<std::size_t>(plan.shared_bytes),
                  .dependent = true},
                 params);
  }
  if (chunked == tokens && !params.batch.is_on_device()) return;
  queue.launch(steps_kernel,
               {.grid = {ceil_div(rows / device::mamba_step_rows, *spec.tuning.warps), sequences},
                .block = plan.threads,
                .dependent = true},
               params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(Mamba2Spec);
