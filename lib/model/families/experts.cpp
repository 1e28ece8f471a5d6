// The blueprint of a layer of experts.

#include <set>

#include "kernels_src/experts/experts_params.h"
#include "model/families/blueprint.hpp"

namespace kjit::models {
namespace {

constexpr int max_model_experts = 1 << 16;

/// Each expert's matrices of these `names`, or with a shape of one axis their biases. A checkpoint may keep
/// them in one tensor, `fused`.
Weight stack_of(const std::string& prefix, const ExpertsBlueprint& experts,
                std::span<const std::string_view> names, std::string_view fused, const Dims& shape) {
  const int count = experts.routing.experts;
  const std::int64_t rows = std::ssize(names) * shape[0];
  const bool is_bias = shape.rank() == 1;
  const auto whole = std::make_shared<Source::Part>(
      is_bias
          ? Source::Part{fmt::format("{}{}_bias", prefix, fused), {count, rows}}
          : Source::Part{
                .name = prefix + std::string{fused}, .shape = {count, rows, shape[1]}, .axes = experts.axes});
  const bool unpackable =
      !is_bias && (shape[0] % 32 != 0 || shape[1] % 32 != 0);  // in this stack or in the other
  Source stack{.shape = shape, .stack = count};
  stack.shape[0] = count * rows;
  for (int expert = 0; expert < count; ++expert) {
    for (int i = 0; i < std::ssize(names); ++i) {
      const auto place = experts.interleaved && names.size() == 2
                             ? device::RowMap{i, 1, 2}
                             : device::RowMap{i * static_cast<int>(shape[0])};
      stack.parts.push_back({fmt::format("{}{}.{}.{}", prefix, expert, names[i], is_bias ? "bias" : "weight"),
                             shape, unpackable, whole, expert, place});
    }
  }
  return std::make_shared<Source>(std::move(stack));
}

}  // namespace

ExpertsBlueprint Blueprint::read_experts(std::array<std::string_view, 2> spellings,
                                         std::string_view width_key, std::string_view top_key) {
  const auto other = keys.maybe<int>(spellings[1]);
  const int experts = keys.count(other ? spellings[1] : spellings[0], device::max_experts);
  if (!keys.is_default(spellings[0]) && keys.get<int>(spellings[0], experts) != experts)
    fail("{} and {} differ", spellings[0], spellings[1]);
  if (experts * layers() > max_model_experts)
    fail("{}: the layers may have {} in all, got {}", spellings[0], max_model_experts, experts * layers());
  keys.pass_over({"output_router_logits", "router_aux_loss_coef", "router_jitter_noise"});
  return {{.experts = experts, .top_k = keys.count(top_key, std::min(experts, 32))},
          keys.count(width_key, max_width)};
}

std::vector<bool> Blueprint::read_sparse_layers() {
  const int interval = keys.count("decoder_sparse_step", INT32_MAX, 1);
  const auto listed = keys.get<std::vector<double>>("mlp_only_layers", std::vector<double>{});
  const std::set<double> dense{listed.begin(), listed.end()};
  std::vector<bool> sparse(layers());
  for (int i = 0; i < layers(); ++i) sparse[i] = (i + 1) % interval == 0 && !dense.contains(i);
  return sparse;
}

Moe LayerBlueprint::mixture(const ExpertsBlueprint& experts, int features) const {
  const int hidden = model_.config.hidden;
  const int count = experts.routing.experts;
  const auto in_module = [&](std::string_view name) {
    return fmt::format("{}{}{}", experts.module, experts.module.empty() ? "" : ".", name);
  };
  const std::string prefix = name_of(in_module("experts."));
  const std::span names = std::span{experts.names}.subspan(model_.gate ? 0 : 1);
  const std::span first_names = names.first(names.size() - 1);
  const std::string_view first_fused = model_.gate ? "gate_up_proj" : "up_proj";
  std::vector<Module> router{{in_module(experts.router), count, true}};
  if (!experts.shared_gate.empty()) router.push_back({experts.shared_gate, 1, true});

  Moe step{.routing = experts.routing,
           .router = projection(hidden, router, experts.biased),
           .width = experts.width,
           .gate = model_.gate,
           .gate_up = stack_of(prefix, experts, first_names, first_fused, {experts.width, features}),
           .down = stack_of(prefix, experts, names.last(1), "down_proj", {features, experts.width}),
           .change = model_.activation};
  if (experts.biased) {
    step.gate_up_bias = stack_of(prefix, experts, first_names, first_fused, {experts.width});
    step.down_bias = stack_of(prefix, experts, names.last(1), "down_proj", {features});
  }
  if (experts.routing.bias) step.bias = tensor(in_module(experts.routing_bias), {count}, DType::f32);
  if (const int width = experts.shared_width; width > 0) {
    std::vector<Module> first;
    for (const std::string_view name : first_names)
      first.push_back({fmt::format("{}.{}", experts.shared, name), width});
    const Module last{fmt::format("{}.{}", experts.shared, names.back()), hidden};
    step.shared = {projection(hidden, first, experts.shared_bias, model_.gate),
                   projection(width, {&last, 1}, experts.shared_bias), !experts.shared_gate.empty()};
    step.shared->expand.change = model_.activation;
  }
  return step;
}

void LayerBlueprint::experts(const ExpertsBlueprint& experts, std::string_view norm_name) {
  const Wire x = norm(norm_name);
  steps_.push_back({mixture(experts, x.width), x.value, Value::hidden});
}

}  // namespace kjit::models
