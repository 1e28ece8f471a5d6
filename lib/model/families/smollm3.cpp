// SmolLM3: Llama with no rotation in every few layers, and perhaps a window in those.

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

/// Despite its name, no_rope_layers has a 1 where there is a rotation.
std::vector<double> read_rotated_layers(Blueprint& model) {
  const int interval = model.keys.count("no_rope_layer_interval", INT32_MAX, 4);
  std::vector<double> usual(model.layers());
  for (int i = 0; i < model.layers(); ++i) usual[i] = (i + 1) % interval != 0 ? 1 : 0;
  auto rotated = model.keys.get<std::vector<double>>("no_rope_layers", usual);
  if (rotated.size() < usual.size())
    fail("no_rope_layers: expected {} of them, got {}", usual.size(), rotated.size());
  return rotated;
}

}  // namespace

void families::smollm3(Blueprint& model) {
  model.begin({{"num_key_value_heads", 4},
               {"max_position_embeddings", 32768},
               {"rope_theta", 2e6},
               {"tie_word_embeddings", true},
               {"use_sliding_window", false}});
  Attention attention = model.read_attention();
  const Rotation rotation = attention.rotation;
  const std::vector<double> rotated = read_rotated_layers(model);
  const std::vector<int> windows = model.read_windows([&](int layer) { return rotated[layer] == 0; });
  const bool attention_bias = model.keys.get<bool>("attention_bias", false);
  const bool mlp_bias = model.keys.get<bool>("mlp_bias", false);

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attention.rotation = rotated[i] != 0 ? rotation : Rotation{};
    attention.window = windows[i];
    layer.attention(attention, attention_bias);
    layer.mlp(mlp_bias);
  }
}

}  // namespace kjit::models
