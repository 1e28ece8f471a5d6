// Llama, and the many models that have its form.

#include "model/families/table.hpp"

namespace kjit::models {

void families::llama(Blueprint& model) {
  model.begin();
  Attention attention = model.read_attention();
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

}  // namespace kjit::models
