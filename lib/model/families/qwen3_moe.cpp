// Qwen3's attention, and experts in most layers.

#include <set>

#include "model/families/table.hpp"

namespace kjit::models {

void families::qwen3_moe(Blueprint& model) {
  Keys& keys = model.keys;
  keys.refuse("layer_types");
  model.begin({{"num_key_value_heads", 4},
               {"use_sliding_window", false},
               {"sliding_window", 4096},
               {"num_experts", 128},
               {"num_experts_per_tok", 8},
               {"moe_intermediate_size", 768}});
  Attention attention = model.read_attention();
  attention.window = model.read_windows([](int /*layer*/) { return true; })[0];
  const bool bias = keys.get<bool>("attention_bias", false);

  ExpertsBlueprint experts =
      model.read_experts({"num_experts", "num_local_experts"}, "moe_intermediate_size");
  experts.routing.normalize = keys.get<bool>("norm_topk_prob", false);
  keys.pass_over_at({{"use_qk_norm", true}, {"shared_expert_intermediate_size", 0}});
  const int interval = keys.count("decoder_sparse_step", INT32_MAX, 1);
  const auto listed = keys.get<std::vector<double>>("mlp_only_layers", std::vector<double>{});
  const std::set<double> dense{listed.begin(), listed.end()};

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    layer.attention(attention, bias, true);
    (i + 1) % interval == 0 && !dense.contains(i) ? layer.experts(experts) : layer.mlp();
  }
}

}  // namespace kjit::models
