#include "ops/experts/experts.hpp"

#include "engine/megakernel/plan.hpp"
#include "kv_cache/layout.hpp"
#include "ops/attention/latent_attention.hpp"
#include "ops/experts/route_experts.hpp"
#include "support/bind.hpp"
#include "support/model_configs.hpp"

namespace kjit::test {
namespace {

using Layer = ops::Definition<ExpertsSpec>;

Experts::Args args_for(const ExpertsSpec& spec, int tokens) {
  const TensorView x = tensor({tokens, spec.hidden}, spec.dtype);
  return {x,
          tensor({tokens, spec.top_k}, DType::i32),
          tensor({tokens, spec.top_k}, DType::f32),
          tensor({spec.experts, 2 * spec.intermediate, spec.hidden}, spec.dtype),
          tensor({spec.experts, spec.hidden, spec.intermediate}, spec.dtype),
          x};
}

const Device gpu{.multiprocessors = 132};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("bad specs of experts are refused by name") {
  const auto route = [](const RouteExpertsSpec& spec) {
    ops::Definition<RouteExpertsSpec>::plan(spec, Arch::sm_80);
  };
  CHECK_ERROR(InvalidArgument, "top_k", route({.experts = 4, .top_k = 5}));
  CHECK_ERROR(InvalidArgument, "groups", route({.experts = 10, .top_k = 2, .groups = 4}));
  CHECK_ERROR(InvalidArgument, "top_groups", route({.experts = 8, .top_k = 3, .groups = 4}));
  CHECK_ERROR(InvalidArgument, "intermediate",
              Layer::plan({DType::bf16, 8, 2, 64, 40, false, 4}, Arch::sm_80));
  CHECK_ERROR(
      InvalidArgument, "bits is missing",
      Layer::plan({.experts = 8, .top_k = 2, .hidden = 64, .intermediate = 64, .fp8 = true}, Arch::sm_80));
  CHECK_ERROR(InvalidArgument, "scale",
              ops::Definition<LatentAttentionSpec>::plan({.heads = 16, .page_size = 16}, Arch::sm_80));
}

TEST_CASE("bad tensors for experts are refused by name") {
  const Layer::Plan plan = Layer::plan({DType::bf16, 8, 2, 64, 32}, Arch::sm_90a);
  const auto bind_with = [&](ConstTensorView Experts::Args::*argument, const ConstTensorView& view) {
    Experts::Args args = args_for(plan.spec, 3);
    args.*argument = view;
    Layer::bind(plan, args, gpu);
  };
  CHECK_ERROR(InvalidArgument, "chosen", bind_with(&Experts::Args::chosen, tensor({3, 2}, DType::f32)));
  CHECK_ERROR(InvalidArgument, "down", bind_with(&Experts::Args::down, tensor({8, 32, 64}, DType::bf16)));
  CHECK_ERROR(InvalidArgument, "down_scales",
              bind_with(&Experts::Args::down_scales, tensor({8}, DType::bf16)));
  CHECK_ERROR(InvalidArgument, "shared_gate",
              bind_with(&Experts::Args::shared_gate, tensor({3}, DType::f32)));
}

TEST_CASE("the experts' stages fit every target, and their workspace never shrinks") {
  for (const Arch arch : all_archs) {
    const Layer::Plan plan = Layer::plan({DType::bf16, 128, 8, 2048, 768}, arch);
    std::size_t before = 0;
    for (int tokens = 1; tokens < 20000; tokens += 1 + tokens / 8) {
      const Layer::Call call = Layer::bind(plan, args_for(plan.spec, tokens), gpu);
      CHECK(call.layers[0].schedule.stages >= 2);
      CHECK(std::cmp_less_equal(call.configs[0].shared_bytes, ops::shared_bytes_for_each(1, arch)));
      CHECK(call.workspace_bytes >= std::exchange(before, call.workspace_bytes));
    }
  }
}

TEST_CASE("what latent attention and experts rule out is named") {
  const auto megakernel = [](const std::string& config) {
    models::MegakernelPlan{parse_config(config), Arch::sm_90a, {132}};
  };
  CHECK_ERROR(Unavailable, "no latent attention", megakernel(latent_configs()[0]));
  CHECK_ERROR(Unavailable, "multiple of 32", megakernel(replaced(expert_configs()[0], "384", "72")));
  CHECK_ERROR(InvalidArgument, "latent attention must be bf16",
              models::CacheLayout(parse_config(latent_configs()[0]), {.dtype = DType::e4m3}));
}

TEST_SUITE_END();

}  // namespace kjit::test
