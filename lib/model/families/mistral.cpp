// Mistral: Llama with a window. Mixtral has experts in place of its MLP.

#include "core/text.hpp"
#include "model/families/table.hpp"

namespace kjit::models {
namespace {

void describe(Blueprint& model, const std::optional<ExpertsBlueprint>& experts = {}) {
  Attention attention = model.read_attention();
  const std::vector<int> windows = model.read_windows([](int /*layer*/) { return true; });

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attention.window = windows[i];
    layer.attention(attention);
    experts ? layer.experts(*experts) : layer.mlp();
  }
}

}  // namespace

void families::mistral(Blueprint& model) {
  model.begin({{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  describe(model);
}

/// transformers saves a Mistral that has layer_types under this name.
void families::ministral(Blueprint& model) { mistral(model); }

void families::ministral3(Blueprint& model) {
  const Json::Object yarn{{"rope_type", "yarn"},
                          {"rope_theta", 1e6},
                          {"factor", 16.0},
                          {"original_max_position_embeddings", 16384},
                          {"mscale", 1.0},
                          {"mscale_all_dim", 1.0},
                          {"llama_4_scaling_beta", 0.1}};
  model.keys.refuse("layer_types");
  model.begin({{"num_key_value_heads", 8},
               {"head_dim", 128},
               {"max_position_embeddings", 262144},
               {"rms_norm_eps", 1e-5},
               {"rope_parameters", yarn}});
  model.grows_queries = true;
  describe(model);
}

/// It adds images to a text model that has a type of its own.
void families::mistral3(Blueprint& model) {
  const std::string type = model.keys.word("model_type", "mistral");
  if (type != "mistral" && type != "ministral" && type != "ministral3")
    fail("text_config: the model_type {} is not supported; mistral, ministral and ministral3 are",
         quote(type));
  type == "ministral3" ? ministral3(model) : mistral(model);
  model.config.tie(true);  // unless the checkpoint has a head
}

void families::mixtral(Blueprint& model) {
  model.keys.refuse("layer_types");
  model.begin({{"num_key_value_heads", 8},
               {"max_position_embeddings", 131072},
               {"rms_norm_eps", 1e-5},
               {"rope_theta", 1e6},
               {"num_local_experts", 8},
               {"num_experts_per_tok", 2}});
  ExpertsBlueprint experts = model.read_experts({"num_local_experts", "num_experts"}, "intermediate_size");
  experts.routing.normalize = true;
  experts.module = "block_sparse_moe";
  experts.names = {"w1", "w3", "w2"};
  describe(model, experts);
}

}  // namespace kjit::models
