// Gemma 3's text model: a norm on both sides of each block, and most layers with a window and a rotation of
// their own.

#include <cmath>

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

Json::Object defaults() {
  return {{"vocab_size", 262208},
          {"hidden_size", 2304},
          {"intermediate_size", 9216},
          {"num_hidden_layers", 26},
          {"num_attention_heads", 8},
          {"num_key_value_heads", 4},
          {"head_dim", 256},
          {"hidden_activation", "gelu_pytorch_tanh"},
          {"max_position_embeddings", 131072},
          {"sliding_window", 4096},
          {"tie_word_embeddings", true}};
}

/// rope_scaling is laid over the full layers' parameters.
std::pair<Rotation, Rotation> read_full_and_sliding(Blueprint& model, int head_dim) {
  Keys& keys = model.keys;
  Keys by_type{keys.object("rope_parameters")};
  const Json& scaling = keys.object("rope_scaling");
  Json::Object full = scaling.object();
  for (const auto& member : by_type.object("full_attention").object()) {
    if (scaling.find(member.first) == nullptr) full.push_back(member);
  }
  const Json& sliding = by_type.object("sliding_attention");
  if (!by_type.unread().empty())
    fail("rope_parameters: expected full_attention and sliding_attention, got {}",
         quote(by_type.unread()[0]));
  if (by_type.object("full_attention").object().empty() && scaling.find("type") != nullptr &&
      scaling.find("rope_type") == nullptr)
    full.emplace_back("rope_type", "default");  // transformers fills that in first, so the older key loses
  return {rotation_from(model, head_dim, full, "full_attention", keys.get<double>("rope_theta", 1e6)),
          rotation_from(model, head_dim, sliding, "sliding_attention",
                        keys.get<double>("rope_local_base_freq", 1e4))};
}

}  // namespace

void families::gemma3(Blueprint& model) {
  model.begin(defaults(), NormWeight::one_plus);
  Keys& keys = model.keys;
  if (keys.get<bool>("use_bidirectional_attention", false))
    fail("use_bidirectional_attention is not supported");
  if (model.nested) keys.refuse("final_logit_softcapping");  // transformers' two classes disagree on it
  model.config.lookup.scale = std::sqrt(model.config.hidden);
  if (const auto cap = keys.maybe<double>("final_logit_softcapping")) {
    ops::require_positive("final_logit_softcapping", *cap);
    model.config.head.cap = ScoreChange::soft_cap(*cap);
  }

  Attention attention = model.read_attention(false);
  attention.scale = 1 / std::sqrt(keys.count("query_pre_attn_scalar", INT32_MAX, 256));
  const auto [full, sliding] = read_full_and_sliding(model, attention.head_dim);
  const bool bias = keys.get<bool>("attention_bias", false);
  const int pattern = keys.count("sliding_window_pattern", INT32_MAX, 6);
  keys.pass_over({"_sliding_window_pattern"});
  const std::vector<bool> slides =
      model.read_layer_types("sliding_attention", [&](int layer) { return (layer + 1) % pattern != 0; });
  const std::vector<int> windows = model.read_windows([&](int layer) { return slides[layer]; });

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attention.rotation = slides[i] ? sliding : full;
    attention.window = windows[i];
    const auto attended = layer.attend(layer.norm("input_layernorm"), attention, bias, true);
    layer.add(attended, "self_attn.o_proj", bias, "post_attention_layernorm");
    const auto inner = layer.expand(layer.norm("pre_feedforward_layernorm"));
    layer.add(inner, "mlp.down_proj", false, "post_feedforward_layernorm");
  }
}

}  // namespace kjit::models
