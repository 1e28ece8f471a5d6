// Mistral: Llama with a window.

#include "models/families/rotation.hpp"
#include "models/families/table.hpp"

namespace kjit::models {

void families::mistral(Blueprint& model) {
  model.begin({{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  Attention attention = model.read_attention();
  attention.rotation = read_rotation(model, attention.head_dim);
  const std::vector<int> windows = model.read_windows([](int /*layer*/) { return true; });

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attention.window = windows[i];
    layer.norm("input_layernorm");
    layer.attend(attention);
    layer.add("self_attn.o_proj");
    layer.mlp();
  }
}

/// transformers saves a Mistral that has layer_types under this name.
void families::ministral(Blueprint& model) { mistral(model); }

}  // namespace kjit::models
