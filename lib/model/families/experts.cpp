// The blueprint of a layer of experts.

#include "kernels_src/experts/experts_params.h"
#include "model/families/blueprint.hpp"

namespace kjit::models {
namespace {

constexpr int max_model_experts = 1 << 16;

/// Each expert's matrices of these `names`, which a checkpoint may keep in one tensor, `fused`.
Weight stack_of(const std::string& prefix, int experts, std::span<const std::string_view> names,
                std::string_view fused, const Dims& shape) {
  const std::int64_t rows = std::ssize(names) * shape[0];
  const auto whole =
      std::make_shared<Source::Part>(Source::Part{prefix + std::string{fused}, {experts, rows, shape[1]}});
  const bool unpackable = shape[0] % 32 != 0 || shape[1] % 32 != 0;  // in this stack or in the other
  Source stack{.shape = {experts * rows, shape[1]}, .stack = experts};
  for (int expert = 0; expert < experts; ++expert) {
    for (const std::string_view name : names)
      stack.parts.push_back({fmt::format("{}{}.{}.weight", prefix, expert, name), shape, unpackable, whole,
                             std::ssize(stack.parts) * shape.elements()});
  }
  return std::make_shared<Source>(std::move(stack));
}

}  // namespace

ExpertsBlueprint Blueprint::read_experts(std::array<std::string_view, 2> spellings,
                                         std::string_view width_key) {
  const auto other = keys.maybe<int>(spellings[1]);
  const int experts = keys.count(other ? spellings[1] : spellings[0], device::max_experts);
  if (!keys.is_default(spellings[0]) && keys.get<int>(spellings[0], experts) != experts)
    fail("{} and {} differ", spellings[0], spellings[1]);
  if (experts * layers() > max_model_experts)
    fail("{}: the layers may have {} in all, got {}", spellings[0], max_model_experts, experts * layers());
  keys.pass_over({"output_router_logits", "router_aux_loss_coef", "router_jitter_noise"});
  return {{.experts = experts, .top_k = keys.count("num_experts_per_tok", std::min(experts, 32))},
          keys.count(width_key, max_width)};
}

void LayerBlueprint::experts(const ExpertsBlueprint& experts) {
  const int hidden = model_.config.hidden;
  const int count = experts.routing.experts;
  const std::string prefix = name_of(experts.module + ".experts.");
  const std::span names{experts.names};
  std::vector<Module> router{{experts.module + ".gate", count, true}};
  if (!experts.shared_gate.empty()) router.push_back({experts.shared_gate, 1, true});

  Moe step{.routing = experts.routing,
           .router = projection(hidden, router),
           .width = experts.width,
           .gate = model_.gate,
           .gate_up = stack_of(prefix, count, names.first(2), "gate_up_proj", {experts.width, hidden}),
           .down = stack_of(prefix, count, names.last(1), "down_proj", {hidden, experts.width})};
  if (experts.routing.bias)
    step.bias = tensor(experts.module + ".gate.e_score_correction_bias", {count}, DType::f32);
  if (const int width = experts.shared_width; width > 0) {
    const auto module = [&](int index, int rows) {
      return Module{fmt::format("{}.{}", experts.shared, names[index]), rows};
    };
    step.shared = {
        projection(hidden, std::array{module(0, width), module(1, width)}, experts.shared_bias, model_.gate),
        projection(width, std::array{module(2, hidden)}, experts.shared_bias), !experts.shared_gate.empty()};
  }
  const Wire x = norm("post_attention_layernorm");
  steps_.push_back({std::move(step), x.value, Value::hidden});
}

}  // namespace kjit::models
