// Llama, and the many models that have its form. Granite adds four factors.

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

void describe(Blueprint& model, const Attention& attention) {
  model.refuse_windows();
  model.read_layer_types("full_attention", [](int /*layer*/) { return false; });
  const bool attention_bias = model.keys.get<bool>("attention_bias", false);
  const bool mlp_bias = model.keys.get<bool>("mlp_bias", false);

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    layer.attention(attention, attention_bias);
    layer.mlp(mlp_bias);
  }
}

}  // namespace

void families::llama(Blueprint& model) {
  model.begin();
  describe(model, model.read_attention());
}

void families::granite(Blueprint& model) {
  model.begin({{"max_position_embeddings", 2048}});
  const auto factor = [&](std::string_view key) {
    const auto value = model.keys.get<double>(key, 1);
    ops::require_positive(key, value);
    return value;
  };
  model.config.lookup.scale = factor("embedding_multiplier");
  model.config.head.cap = ScoreChange::times(1 / factor("logits_scaling"));
  model.residual_scale = factor("residual_multiplier");
  Attention attention = model.read_attention();
  attention.scale = factor("attention_multiplier");
  describe(model, attention);
}

}  // namespace kjit::models
