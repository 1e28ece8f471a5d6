// gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped
// gate.

#include "model/families/table.hpp"

namespace kjit::models {

void families::gpt_oss(Blueprint& model) {
  Keys& keys = model.keys;
  const Json::Object yarn{{"rope_type", "yarn"},
                          {"factor", 32.0},
                          {"truncate", false},
                          {"original_max_position_embeddings", 4096}};
  model.begin({{"vocab_size", 201088},
               {"hidden_size", 2880},
               {"intermediate_size", 2880},
               {"num_hidden_layers", 36},
               {"num_attention_heads", 64},
               {"num_key_value_heads", 8},
               {"head_dim", 64},
               {"num_local_experts", 128},
               {"num_experts_per_tok", 4},
               {"sliding_window", 128},
               {"max_position_embeddings", 131072},
               {"rms_norm_eps", 1e-5},
               {"rope_theta", 150000.0},
               {"rope_parameters", yarn}});
  model.gate = Gate::clamped_silu();
  Attention attention = model.read_attention();
  const std::vector<int> windows = model.read_windows([](int layer) { return layer % 2 == 0; });
  const bool bias = keys.get<bool>("attention_bias", true);

  ExpertsBlueprint experts = model.read_experts({"num_local_experts", "num_experts"}, "intermediate_size");
  experts.routing.normalize = experts.biased = experts.interleaved = true;
  experts.router = "router";
  experts.axes = Source::Axes::inputs_first;
  keys.pass_over({"initial_context_length"});
  keys.pass_over_at(
      {{"swiglu_limit", 7}, {"swiglu_limit", 7.0}, {"experts_per_token", experts.routing.top_k}});

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attention.window = windows[i];
    attention.sinks = layer.tensor("self_attn.sinks", {attention.query_heads}, DType::f32);
    layer.attention(attention, bias);
    layer.experts(experts);
  }
}

}  // namespace kjit::models
