// Qwen2 has biases on its queries, keys and values. Qwen3 has a norm on each head in their place.

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

void describe(Blueprint& model, bool input_bias, bool output_bias, bool head_norms,
              Json::Object defaults = {}) {
  defaults.insert(defaults.end(), {{"use_sliding_window", false}, {"sliding_window", 4096}});
  model.begin(std::move(defaults));
  Attention attention = model.read_attention();
  const std::vector<int> windows =
      model.read_windows([&](int layer) { return layer >= model.keys.get<int>("max_window_layers", 28); });

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attention.window = windows[i];
    const auto attended = layer.attend(layer.norm("input_layernorm"), attention, input_bias, head_norms);
    layer.add(attended, "self_attn.o_proj", output_bias);
    layer.mlp();
  }
}

}  // namespace

void families::qwen2(Blueprint& model) { describe(model, true, false, false); }

void families::qwen3(Blueprint& model) {
  const bool bias = model.keys.get<bool>("attention_bias", false);
  describe(model, bias, bias, true);
}

void families::qwen2_5_vl(Blueprint& model) {
  model.rope_spellings = {{"mrope", "default"}};
  describe(model, true, false, false,
           {{"rope_theta", 1e6},
            {"rms_norm_eps", 1e-5},
            {"num_key_value_heads", 8},
            {"max_window_layers", 80},
            {"max_position_embeddings", 32768}});
}

void families::qwen3_vl(Blueprint& model) {
  model.keys.refuse("layer_types");
  if (model.keys.get<bool>("use_sliding_window", false))
    fail("use_sliding_window is not supported for this model_type");
  const bool bias = model.keys.get<bool>("attention_bias", false);
  describe(model, bias, bias, true,
           {{"rope_theta", 5e5},
            {"head_dim", 128},
            {"num_key_value_heads", 32},
            {"max_position_embeddings", 128000}});
}

}  // namespace kjit::models
