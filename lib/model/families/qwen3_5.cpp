// Qwen3.5: Gated DeltaNet, with a gated attention in every few layers. Its MLPs may be experts.

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

void recur(Blueprint& model, LayerBlueprint& layer) {
  const auto size = [&](std::string_view key) { return model.keys.count(key, 1024); };
  DeltaNet delta{size("linear_num_key_heads"), size("linear_num_value_heads"), size("linear_key_head_dim"),
                 size("linear_value_head_dim"), size("linear_conv_kernel_dim")};
  ops::require_groups("linear_num_value_heads", delta.value_heads, "linear_num_key_heads", delta.key_heads);
  delta.taps = std::make_shared<Source>(
      Source{.parts = {{layer.name_of("linear_attn.conv1d.weight"), {delta.channels(), 1, delta.conv_width}}},
             .shape = {delta.conv_width, delta.channels()},
             .transposed = true});
  delta.a_log = layer.tensor("linear_attn.A_log", {delta.value_heads}, DType::f32);
  delta.dt_bias = layer.tensor("linear_attn.dt_bias", {delta.value_heads}, DType::f32);
  delta.output_norm = {layer.tensor("linear_attn.norm.weight", {delta.value_dim}, DType::f32),
                       NormWeight::plain, model.config.head.norm.epsilon};

  const auto heads =
      layer.project(layer.norm("input_layernorm"), {{"linear_attn.in_proj_qkv", delta.channels()},
                                                    {"linear_attn.in_proj_z", delta.outputs()},
                                                    {"linear_attn.in_proj_a", delta.value_heads, true},
                                                    {"linear_attn.in_proj_b", delta.value_heads, true}});
  layer.add(layer.mix(heads, delta), "linear_attn.out_proj");
}

void describe(Blueprint& model, const std::optional<ExpertsBlueprint>& experts = {}) {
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
    recurs[i] ? recur(model, layer) : layer.attention(attention, bias, true);
    experts ? layer.experts(*experts) : layer.mlp();
  }
  LayerBlueprint mtp =
      model.mtp("mtp.", {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm"});
  mtp.attention(attention, bias, true);
  experts ? mtp.experts(*experts) : mtp.mlp();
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
  ExpertsBlueprint experts = model.read_experts({"num_experts", "num_experts"}, "moe_intermediate_size");
  experts.routing.normalize = true;
  experts.shared = "mlp.shared_expert";
  experts.shared_width = model.keys.count("shared_expert_intermediate_size", max_width, 512);
  experts.shared_gate = "mlp.shared_expert_gate";
  describe(model, experts);
}

}  // namespace kjit::models
