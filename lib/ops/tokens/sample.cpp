#include "ops/tokens/sample.hpp"

#include <algorithm>
#include <limits>

#include "core/math.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<SampleSpec>;

using Greedy = Definition<ArgmaxSpec>;

namespace {

enum KernelIndex : std::size_t { groups_kernel, groups_by_warps_kernel, choose_kernel, log_probs_kernel };

int parts_of(int vocabulary) { return std::min(ceil_div(vocabulary, 2048), 128); }

template <class Plan, class Spec>
Plan plan_for(Spec spec) {
  require_dtype("dtype", spec.dtype);
  require_range("vocabulary", spec.vocabulary, 1, max_vocabulary);
  const int threads = WarpTuned::resolve(spec.tuning, 8);
  return {spec, threads};
}

Program program_for(const auto& spec, bool random) {
  return program_of(spec, "tokens/sample.cuh",
                    Config{}.set("parts", parts_of(spec.vocabulary)).set("random", random));
}

SampleCall bind_logits(const auto& plan, const auto& args, const Device& device, bool wants_log_probs) {
  TensorChecker check{device.ordinal, plan.spec.dtype};
  SampleCall call{.rows = TensorChecker::count("logits", args.logits, 0, 1 << 20),
                  .parts = parts_of(plan.spec.vocabulary),
                  .threads = plan.threads,
                  .wants_log_probs = wants_log_probs};
  call.by_warps = call.rows * call.parts >= 16 * device.multiprocessors;
  call.params.rows = static_cast<int>(call.rows);
  call.params.logits = check.rows("logits", args.logits, {call.rows, plan.spec.vocabulary});
  call.params.tokens = static_cast<int*>(check.require("tokens", args.tokens, {call.rows}, DType::i32));
  call.workspace_bytes =
      call.rows * call.parts * warp_size * sizeof(device::Group) * (wants_log_probs ? 2 : 1);
  call.params.groups = static_cast<device::Group*>(
      check.workspace(args.workspace, static_cast<std::int64_t>(call.workspace_bytes)));
  return call;
}

void bind_draws(const SampleSpec::Args& args, const TensorChecker& check, std::int64_t rows,
                device::SampleParams& params) {
  const Draw draw{args.temperature, args.top_k, args.top_p, args.seed, args.min_p};
  params.positions = {check.indices("positions", args.positions, rows), args.start_position};
  params.temperatures = check.row_floats("temperatures", args.temperatures, rows, draw.inverse_temperature);
  params.top_ks = check.indices("top_ks", args.top_ks, rows);
  params.top_k = draw.top_k;
  params.top_ps = check.row_floats("top_ps", args.top_ps, rows, draw.top_p);
  params.min_ps = check.row_floats("min_ps", args.min_ps, rows, draw.min_p);
  params.seeds = check.indices("seeds", args.seeds, rows);
  params.seed = draw.seed;
  params.forced = check.indices("forced", args.forced, rows);
}

/// `words` checks tensors of i32.
void bind_adjustments(const SampleSpec::Args& args, TensorChecker& words, const Dims& logits,
                      device::SampleParams& params) {
  const std::int64_t rows = logits[0];
  if (args.mask) params.mask = words.rows("mask", args.mask, {rows, ceil_div(logits[1], 32)});
  if (args.repetition_penalties || args.presence_penalties || args.frequency_penalties) {
    params.counts = words.rows("counts", args.counts, logits);
  } else {
    TensorChecker::forbid("counts", args.counts, "there is no penalty");
  }
  params.repetition_penalties = words.row_floats("repetition_penalties", args.repetition_penalties, rows, 1);
  params.presence_penalties = words.row_floats("presence_penalties", args.presence_penalties, rows, 0);
  params.frequency_penalties = words.row_floats("frequency_penalties", args.frequency_penalties, rows, 0);
}

void bind_log_probs(const SampleSpec::Args& args, TensorChecker& words, std::int64_t rows,
                    device::SampleParams& params) {
  if (args.log_probs)
    params.log_probs = static_cast<float*>(words.require("log_probs", args.log_probs, {rows}, DType::f32));
  if (!args.top_tokens && !args.top_log_probs) return;
  params.top_count = TensorChecker::count("top_tokens", args.top_tokens, 1, device::max_top_count);
  params.top_tokens = words.rows("top_tokens", args.top_tokens, {rows, params.top_count});
  params.top_log_probs = words.per_head("top_log_probs", args.top_log_probs, rows, params.top_count);
  if (!args.top_log_probs) fail("top_log_probs is missing, and goes with top_tokens");
}

}  // namespace

Draw::Draw(double heat, std::int64_t k, double p, std::int64_t noise_seed, double least_share)
    : temperature{heat},
      inverse_temperature{temperature < 1e-6 ? 0 : static_cast<float>(1 / temperature)},
      top_k{k > 0 && k < max_vocabulary ? static_cast<int>(k) : 0},
      top_p{std::max(static_cast<float>(p), std::numeric_limits<float>::min())},
      seed{noise_seed},
      min_p{static_cast<float>(least_share)} {
  if (!(least_share >= 0 && least_share <= 1)) fail("min_p: expected 0 to 1, got {}", least_share);
  if (!(temperature >= 0 && temperature <= 1e6)) fail("temperature: expected 0 to 1e6, got {}", temperature);
  if (k < -1) fail("top_k: expected a count, or 0 or -1 for all, got {}", k);
  if (!(p > 0 && p <= 1)) fail("top_p: expected more than 0 and at most 1, got {}", p);
}

Greedy::Plan Greedy::plan(Spec spec, Arch /*arch*/) { return plan_for<Plan>(spec); }
Program Greedy::program(const Plan& plan) { return program_for(plan.spec, false); }
SampleCall Greedy::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  return bind_logits(plan, args, device, false);
}

Self::Plan Self::plan(Spec spec, Arch /*arch*/) { return plan_for<Plan>(spec); }
Program Self::program(const Plan& plan) { return program_for(plan.spec, true); }

SampleCall Self::bind(const Plan& plan, const Spec::Args& args, const Device& device) {
  TensorChecker words{device.ordinal, DType::i32};
  SampleCall call = bind_logits(plan, args, device, args.log_probs || args.top_tokens);
  bind_draws(args, words, call.rows, call.params);
  bind_adjustments(args, words, args.logits.shape, call.params);
  bind_log_probs(args, words, call.rows, call.params);
  return call;
}

void SampleCall::enqueue(Queue& queue) {
  if (rows == 0) return;
  params.groups = static_cast<device::Group*>(queue.workspace(params.groups, workspace_bytes));
  if (wants_log_probs) params.raw_groups = params.groups + rows * parts * warp_size;
  const LaunchConfig by_rows{.grid = rows, .block = device::cutoff_threads, .dependent = true};
  if (by_warps) {
    queue.launch(groups_by_warps_kernel,
                 {.grid = ceil_div(rows * parts, device::parts_per_block),
                  .block = device::parts_per_block * warp_size,
                  .dependent = true},
                 params);
  } else {
    queue.launch(groups_kernel, {.grid = rows * parts, .block = threads, .dependent = true}, params);
  }
  queue.launch(choose_kernel, by_rows, params);
  if (wants_log_probs) queue.launch(log_probs_kernel, by_rows, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(SampleSpec);
KJIT_INSTANTIATE_OP(ArgmaxSpec);
