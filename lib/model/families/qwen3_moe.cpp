// Qwen3's attention, and experts in most layers.

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

ExpertsBlueprint read_experts(Blueprint& model) {
  model.keys.refuse("layer_types");
  model.keys.pass_over_at({{"use_qk_norm", true}, {"shared_expert_intermediate_size", 0}});
  return model.read_experts({"num_experts", "num_local_experts"}, "moe_intermediate_size");
}

void describe(Blueprint& model, const ExpertsBlueprint& experts, int window) {
  Attention attention = model.read_attention();
  attention.window = window;
  const bool bias = model.keys.get<bool>("attention_bias", false);
  const std::vector<bool> sparse = model.read_sparse_layers();

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    layer.attention(attention, bias, true);
    sparse[i] ? layer.experts(experts) : layer.mlp();
  }
}

}  // namespace

void families::qwen3_moe(Blueprint& model) {
  model.begin({{"num_key_value_heads", 4},
               {"use_sliding_window", false},
               {"sliding_window", 4096},
               {"num_experts", 128},
               {"num_experts_per_tok", 8},
               {"moe_intermediate_size", 768}});
  ExpertsBlueprint experts = read_experts(model);
  experts.routing.normalize = model.keys.get<bool>("norm_topk_prob", false);
  describe(model, experts, model.read_windows([](int /*layer*/) { return true; })[0]);
}

void families::qwen3_vl_moe(Blueprint& model) {
  model.begin({{"num_key_value_heads", 16},
               {"num_experts", 60},
               {"num_experts_per_tok", 4},
               {"moe_intermediate_size", 1408},
               {"rope_theta", 5e5},
               {"max_position_embeddings", 128000},
               {"tie_word_embeddings", !model.nested}});
  ExpertsBlueprint experts = read_experts(model);
  experts.routing.normalize = true;
  experts.axes = Source::Axes::by_shape;
  model.keys.pass_over_at({{"norm_topk_prob", true}});
  describe(model, experts, 0);
}

}  // namespace kjit::models
