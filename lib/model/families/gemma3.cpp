// Gemma 2 and Gemma 3's text model: a norm on both sides of each block, and a window in many layers. In the
// later one those have a rotation of their own.

#include <cmath>

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

Json::Object defaults_with(Json::Object own) {
  own.insert(own.end(), {{"hidden_size", 2304},
                         {"intermediate_size", 9216},
                         {"num_hidden_layers", 26},
                         {"num_attention_heads", 8},
                         {"num_key_value_heads", 4},
                         {"head_dim", 256},
                         {"hidden_activation", "gelu_pytorch_tanh"},
                         {"sliding_window", 4096},
                         {"tie_word_embeddings", true}});
  return own;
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

/// Gives the attention, but for its rotation.
Attention begin(Blueprint& model, Json::Object defaults) {
  model.begin(defaults_with(std::move(defaults)), NormWeight::one_plus);
  if (model.keys.get<bool>("use_bidirectional_attention", false))
    fail("use_bidirectional_attention is not supported");
  model.config.lookup.scale = std::sqrt(model.config.hidden);
  model.config.head.cap = model.read_cap("final_logit_softcapping");
  Attention attention = model.read_attention(false);
  attention.scale = 1 / std::sqrt(model.keys.count("query_pre_attn_scalar", INT32_MAX, 256));
  return attention;
}

void describe_layer(Blueprint& model, int index, const Attention& attention, bool head_norms) {
  const bool bias = model.keys.get<bool>("attention_bias", false);
  LayerBlueprint layer = model.layer(index);
  const auto attended = layer.attend(layer.norm("input_layernorm"), attention, bias, head_norms);
  layer.add(attended, "self_attn.o_proj", bias, "post_attention_layernorm");
  const auto inner = layer.expand(layer.norm("pre_feedforward_layernorm"));
  layer.add(inner, "mlp.down_proj", false, "post_feedforward_layernorm");
}

}  // namespace

void families::gemma2(Blueprint& model) {
  Attention attention = begin(model, {{"vocab_size", 256000},
                                      {"max_position_embeddings", 8192},
                                      {"final_logit_softcapping", 30.0},
                                      {"attn_logit_softcapping", 50.0}});
  attention.rotation = read_rotation(model, attention.head_dim);
  attention.score = model.read_cap("attn_logit_softcapping");
  model.keys.pass_over({"hidden_act", "sliding_window_size"});  // which repeat other keys
  const std::vector<int> windows = model.read_windows([](int layer) { return layer % 2 == 0; });
  for (int i = 0; i < model.layers(); ++i) {
    attention.window = windows[i];
    describe_layer(model, i, attention, false);
  }
}

void families::gemma3(Blueprint& model) {
  Keys& keys = model.keys;
  if (model.nested) keys.refuse("final_logit_softcapping");  // transformers' two classes disagree on it
  Attention attention = begin(model, {{"vocab_size", 262208}, {"max_position_embeddings", 131072}});
  const auto [full, sliding] = read_full_and_sliding(model, attention.head_dim);
  const int pattern = keys.count("sliding_window_pattern", INT32_MAX, 6);
  keys.pass_over({"_sliding_window_pattern"});
  const std::vector<bool> slides =
      model.read_layer_types("sliding_attention", [&](int layer) { return (layer + 1) % pattern != 0; });
  const std::vector<int> windows = model.read_windows([&](int layer) { return slides[layer]; });

  for (int i = 0; i < model.layers(); ++i) {
    attention.rotation = slides[i] ? sliding : full;
    attention.window = windows[i];
    describe_layer(model, i, attention, true);
  }
}

}  // namespace kjit::models
