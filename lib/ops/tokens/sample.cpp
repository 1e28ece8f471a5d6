#include "ops/tokens/sample.hpp"

#include <algorithm>
#include <limits>

#include "core/math.hpp"
#include "jit/embedded.hpp"
#include "ops/op_impl.hpp"
#include "ops/tensor_checker.hpp"

namespace kjit::ops {

using Self = Definition<SampleSpec>;

using Greedy = Definition<ArgmaxSpec>;

namespace {

int parts_of(int vocabulary) { return std::min(ceil_div(vocabulary, 2048), 128); }

template <class Plan, class Spec>
Plan plan_for(Spec spec) {
  require_dtype("dtype", spec.dtype);
  require_range("vocabulary", spec.vocabulary, 1, max_vocabulary);
  const int threads = WarpTuned::resolve(spec.tuning, 8);
  return {spec, threads};
}

Program program_for(const auto& spec, bool random) {
  Config config;
  config.set("Element", spec.dtype)
      .set("vocabulary", spec.vocabulary)
      .set("parts", parts_of(spec.vocabulary))
      .set("random", random)
      .set("warps", *spec.tuning.warps);
  return jit::embedded_program("kjit/tokens/sample.cuh", std::move(config));
}

SampleCall bind_logits(const auto& plan, const auto& args, const Device& device, bool random) {
  TensorChecker check{device.ordinal, plan.spec.dtype};
  SampleCall call{.rows = TensorChecker::count("logits", args.logits, 0, 1 << 20),
                  .parts = parts_of(plan.spec.vocabulary),
                  .threads = plan.threads};
  call.params.logits = check.rows("logits", args.logits, {call.rows, plan.spec.vocabulary});
  call.params.tokens = static_cast<int*>(check.require("tokens", args.tokens, {call.rows}, DType::i32));
  call.params.top_p = 1;
  const std::size_t search_bytes = sizeof(device::Cutoff) + sizeof(device::Group) * warp_size * call.parts;
  call.workspace_bytes = call.rows * (call.parts * sizeof(*call.params.best) + (random ? search_bytes : 0));
  call.params.best = static_cast<unsigned long long*>(
      check.workspace(args.workspace, static_cast<std::int64_t>(call.workspace_bytes)));
  return call;
}

}  // namespace

Draw::Draw(double heat, std::int64_t k, double p, std::int64_t noise_seed)
    : temperature{heat},
      inverse_temperature{temperature < 1e-6 ? 0 : static_cast<float>(1 / temperature)},
      top_k{k > 0 && k < max_vocabulary ? static_cast<int>(k) : 0},
      top_p{std::max(static_cast<float>(p), std::numeric_limits<float>::min())},
      seed{noise_seed} {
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
  SampleCall call = bind_logits(plan, args, device, true);
  const Draw draw{args.temperature, args.top_k, args.top_p, args.seed};
  call.params.positions = {
      TensorChecker{device.ordinal, DType::i32}.indices("positions", args.positions, call.rows),
      args.start_position};
  call.params.seed = draw.seed;
  call.params.inverse_temperature = draw.inverse_temperature;
  call.params.top_k = draw.top_k;
  call.params.top_p = draw.top_p;
  return call;
}

void SampleCall::enqueue(Queue& queue) {
  if (rows == 0) return;
  params.best = static_cast<unsigned long long*>(queue.workspace(params.best, workspace_bytes));
  const LaunchConfig by_parts{.grid = rows * parts, .block = threads, .dependent = true};
  if (params.inverse_temperature > 0 && (params.top_k > 0 || params.top_p < 1)) {
    params.cutoffs = reinterpret_cast<device::Cutoff*>(params.best + rows * parts);
    params.groups = reinterpret_cast<device::Group*>(params.cutoffs + rows);
    queue.launch(0, by_parts, params);
    queue.launch(1, {.grid = rows, .block = device::cutoff_threads, .dependent = true}, params);
  }
  queue.launch(2, by_parts, params);
  queue.launch(3, {.grid = rows, .block = warp_size, .dependent = true}, params);
}

}  // namespace kjit::ops

KJIT_INSTANTIATE_OP(SampleSpec);
KJIT_INSTANTIATE_OP(ArgmaxSpec);
