// Qwen3.5: Gated DeltaNet, with a gated attention in every few layers. Its MLPs may be experts. Qwen3-Next
// stores the same in fewer tensors.

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

using Wire = LayerBlueprint::Wire;

Wire project_apart(LayerBlueprint& layer, Wire x, const DeltaNet& delta) {
  return layer.project(x, {{"linear_attn.in_proj_qkv", delta.channels()},
                           {"linear_attn.in_proj_z", delta.outputs()},
                           {"linear_attn.in_proj_a", delta.value_heads, true},
                           {"linear_attn.in_proj_b", delta.value_heads, true}});
}

/// Each key head has its rows of q, k, v and z in one tensor, and those of b and a in another.
Wire project_by_key_head(LayerBlueprint& layer, Wire x, const DeltaNet& delta) {
  const auto module = [&](std::string_view letter, std::string_view letters, int first, int run, int stride) {
    return LayerBlueprint::Module{fmt::format("linear_attn.in_proj_{}", letter),
                                  delta.key_heads * run,
                                  letters == "ba",
                                  layer.name_of(fmt::format("linear_attn.in_proj_{}", letters)),
                                  delta.key_heads * stride,
                                  {first, run, stride}};
  };
  const int key = delta.key_dim;
  const int heads = delta.value_heads / delta.key_heads;
  const int value = heads * delta.value_dim;
  const int all = 2 * (key + value);
  return layer.project(
      x, {module("q", "qkvz", 0, key, all), module("k", "qkvz", key, key, all),
          module("v", "qkvz", 2 * key, value, all), module("z", "qkvz", 2 * key + value, value, all),
          module("a", "ba", heads, heads, 2 * heads), module("b", "ba", 0, heads, 2 * heads)});
}

using Project = decltype(&project_apart);

void recur(Blueprint& model, LayerBlueprint& layer, Project project) {
  const auto size = [&](std::string_view key) { return model.keys.count(key, 1024); };
  DeltaNet delta{{size("linear_conv_kernel_dim")},
                 size("linear_num_key_heads"),
                 size("linear_num_value_heads"),
                 size("linear_key_head_dim"),
                 size("linear_value_head_dim")};
  ops::require_groups("linear_num_value_heads", delta.value_heads, "linear_num_key_heads", delta.key_heads);
  layer.read_recurrence(delta, "linear_attn", delta.channels(), delta.value_heads, delta.value_dim);
  const Wire heads = project(layer, layer.norm("input_layernorm"), delta);
  layer.add(layer.mix(heads, delta), "linear_attn.out_proj");
}

void describe(Blueprint& model, const std::optional<ExpertsBlueprint>& experts = {},
              Project project = project_apart, const std::vector<bool>& sparse = {}) {
  if (model.gate.snippet != Gate::silu().snippet)
    fail("hidden_act: this model_type's convolution is served with silu alone");
  Attention attention = model.read_attention();
  attention.gated = true;
  if (model.keys.get<bool>("use_sliding_window", false)) model.refuse_windows();
  model.keys.pass_over({"sliding_window"});
  model.keys.pass_over_at(
      {{"attn_output_gate", true}, {"output_gate_type", "swish"}, {"output_gate_type", "silu"}});
  const bool bias = model.keys.get<bool>("attention_bias", false);
  const int interval = model.keys.count("full_attention_interval", 1024, 4);
  const std::vector<bool> recurs =
      model.read_layer_types("linear_attention", [&](int layer) { return (layer + 1) % interval != 0; });

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    recurs[i] ? recur(model, layer, project) : layer.attention(attention, bias, true);
    experts && (sparse.empty() || sparse[i]) ? layer.experts(*experts) : layer.mlp();
  }
  LayerBlueprint mtp =
      model.mtp("mtp.", {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm"});
  mtp.attention(attention, bias, true);
  experts ? mtp.experts(*experts) : mtp.mlp();
}

ExpertsBlueprint read_experts(Blueprint& model) {
  ExpertsBlueprint experts = model.read_experts({"num_experts", "num_experts"}, "moe_intermediate_size");
  experts.routing.normalize = true;
  experts.shared = "mlp.shared_expert";
  experts.shared_width = model.keys.count("shared_expert_intermediate_size", max_width, 512);
  experts.shared_gate = "mlp.shared_expert_gate";
  return experts;
}

}  // namespace

void families::qwen3_5(Blueprint& model) {
  model.begin({{"partial_rotary_factor", 0.25}}, NormWeight::one_plus);
  describe(model);
}

void families::qwen3_5_moe(Blueprint& model) {
  model.begin({{"partial_rotary_factor", 0.25},
               {"num_key_value_heads", 2},
               {"head_dim", 256},
               {"intermediate_size", 1},  // which no layer has
               {"num_experts", 256},
               {"num_experts_per_tok", 8},
               {"moe_intermediate_size", 512}},
              NormWeight::one_plus);
  describe(model, read_experts(model));
}

void families::qwen3_next(Blueprint& model) {
  model.begin({{"partial_rotary_factor", 0.25},
               {"num_key_value_heads", 2},
               {"head_dim", 256},
               {"num_experts", 512},
               {"num_experts_per_tok", 10},
               {"moe_intermediate_size", 512},
               {"linear_conv_kernel_dim", 4},
               {"linear_key_head_dim", 128},
               {"linear_value_head_dim", 128},
               {"linear_num_key_heads", 16},
               {"linear_num_value_heads", 32}},
              NormWeight::one_plus);
  ExpertsBlueprint experts = read_experts(model);
  experts.routing.normalize = model.keys.get<bool>("norm_topk_prob", true);
  describe(model, experts, project_by_key_head, model.read_sparse_layers());
}

}  // namespace kjit::models
