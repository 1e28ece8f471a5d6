// MiniMax-M2: Mixtral's layers, with norms of all heads at once, and routed by sigmoids and a bias.

#include "model/families/table.hpp"

namespace kjit::models {

void families::minimax_m2(Blueprint& model) {
  Keys& keys = model.keys;
  const int head_dim = keys.get<int>("head_dim", 128);
  model.begin(
      {{"vocab_size", 200064},
       {"hidden_size", 3072},
       {"intermediate_size", 1536},
       {"num_hidden_layers", 62},
       {"num_attention_heads", 48},
       {"num_key_value_heads", 8},
       {"head_dim", 128},
       {"num_local_experts", 256},
       {"num_experts_per_tok", 8},
       {"max_position_embeddings", 196608},
       {"rope_theta", 5e6},
       {"partial_rotary_factor", 1.0 * keys.get<int>("rotary_dim", head_dim) / std::max(head_dim, 1)}});
  keys.refuse("layer_types");
  model.refuse_windows();
  Attention attention = model.read_attention();
  attention.joint_norms = true;

  ExpertsBlueprint experts = model.read_experts({"num_local_experts", "num_experts"}, "intermediate_size");
  experts.routing.sigmoid = experts.routing.bias = experts.routing.normalize = true;
  experts.module = "block_sparse_moe";
  experts.names = {"w1", "w3", "w2"};
  experts.routing_bias = "e_score_correction_bias";
  keys.pass_over_words(
      "use_mtp num_mtp_modules mtp_transformer_layers mlp_intermediate_size shared_moe_mode");
  keys.pass_over_at({{"attn_type_list", Json::Array(model.layers(), Json{1})},
                     {"use_qk_norm", true},
                     {"qk_norm_type", "per_layer"},
                     {"scoring_func", "sigmoid"},
                     {"use_routing_bias", true},
                     {"shared_intermediate_size", 0},
                     {"layernorm_full_attention_beta", 1.0},
                     {"layernorm_linear_attention_beta", 1.0},
                     {"layernorm_mlp_beta", 1.0}});

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attention.query_norm = model.norm(layer.name_of("self_attn.q_norm"), attention.query_rows());
    attention.key_norm = layer.tensor("self_attn.k_norm.weight", {attention.key_rows()});
    layer.attention(attention);
    layer.experts(experts);
  }
}

}  // namespace kjit::models
