// Nemotron-H, and Nemotron 3. A layer is one block: Mamba-2, an attention with no rotation, an MLP with no
// gate, or such MLPs as experts.

#include <algorithm>

#include "model/families/table.hpp"
#include "ops/experts/route_experts.hpp"

namespace kjit::models {
namespace {

using Wire = LayerBlueprint::Wire;

/// A letter for each layer.
std::string read_pattern(Keys& keys) {
  static const std::map<std::string, char, std::less<>> letters{{"mamba", 'M'},     {"linear_attention", 'M'},
                                                                {"attention", '*'}, {"full_attention", '*'},
                                                                {"mlp", '-'},       {"moe", 'E'}};
  std::string pattern;
  if (const Json* given = keys.find("hybrid_override_pattern"))
    pattern = blaming("hybrid_override_pattern", [&] { return given->string(); });
  if (const Json* types = keys.find("layers_block_type")) {
    pattern.clear();
    blaming("layers_block_type", [&] {
      for (const Json& type : types->array()) {
        if (!letters.contains(type.string())) fail("{} is not supported", quote(type.string()));
        pattern += letters.at(type.string());
      }
    });
  }
  if (pattern.empty()) fail("layers_block_type is missing");
  if (pattern.find_first_not_of("M*-E") != std::string::npos)
    fail("hybrid_override_pattern: expected only M, *, - and E, got {}", quote(pattern));
  if (keys.get<int>("num_hidden_layers", std::ssize(pattern)) != std::ssize(pattern))
    fail("num_hidden_layers: expected the {} that layers_block_type or hybrid_override_pattern has",
         pattern.size());
  return pattern;
}

void recur(Blueprint& model, LayerBlueprint& layer) {
  Keys& keys = model.keys;
  Mamba mamba{{keys.count("conv_kernel", 1024, 4)},
              keys.count("mamba_num_heads", 4096, 128),
              keys.count("n_groups", 4096, 8),
              keys.count("mamba_head_dim", 1024, 64),
              keys.count("ssm_state_size", 1024, 128)};
  ops::require_groups("mamba_num_heads", mamba.heads, "n_groups", mamba.groups);
  layer.read_recurrence(mamba, "mixer", mamba.channels(), mamba.heads, mamba.outputs());
  mamba.skip = layer.tensor("mixer.D", {mamba.heads}, DType::f32);
  if (keys.get<bool>("use_conv_bias", true))
    mamba.conv_bias = layer.tensor("mixer.conv1d.bias", {mamba.channels()});
  const bool bias = keys.get<bool>("use_bias", false);
  const Wire inputs = layer.project(layer.norm("norm"), {{"mixer.in_proj", mamba.inputs()}}, bias);
  layer.add(layer.mix(inputs, mamba), "mixer.out_proj", bias);
}

void attend(Blueprint& model, LayerBlueprint& layer) {
  const Attention attention = model.read_attention(false);
  const Wire heads = layer.project(layer.norm("norm"), {{"mixer.q_proj", attention.query_rows()},
                                                        {"mixer.k_proj", attention.key_rows()},
                                                        {"mixer.v_proj", attention.key_rows()}});
  layer.add(layer.mix(heads, attention), "mixer.o_proj");
}

Wire expand(Blueprint& model, LayerBlueprint& layer, Wire x, const std::string& module, int width) {
  const Wire inner =
      layer.project(x, {{module + ".up_proj", width}}, model.keys.get<bool>("mlp_bias", false));
  std::get<Projection>(layer.last().op).change = model.activation;
  return inner;
}

ExpertsBlueprint read_experts(Blueprint& model) {
  Keys& keys = model.keys;
  ExpertsBlueprint experts =
      model.read_experts({"n_routed_experts", "num_local_experts"}, "moe_intermediate_size");
  RouteExpertsSpec& routing = experts.routing;
  routing.sigmoid = routing.bias = true;
  routing.normalize = keys.get<bool>("norm_topk_prob", true);
  routing.scale = keys.get<double>("routed_scaling_factor", 1);
  routing.groups = keys.count("n_group", 32, 1);
  routing.top_groups = keys.count("topk_group", routing.groups, 1);
  routing.group_best = 2;
  ops::Definition<RouteExpertsSpec>::plan(routing, Arch::sm_80);
  experts.module = "mixer";
  experts.shared = "mixer.shared_experts";
  experts.shared_width = keys.count("moe_shared_expert_intermediate_size", max_width, 7688);
  experts.shared_bias = keys.get<bool>("mlp_bias", false);
  return experts;
}

/// With a latent size, the routed experts work between two projections, and the shared one beside them.
void mix_experts(Blueprint& model, LayerBlueprint& layer) {
  ExpertsBlueprint experts = read_experts(model);
  if (model.keys.find("moe_latent_size") == nullptr) return layer.experts(experts, "norm");
  const int latent = model.keys.count("moe_latent_size", max_width);
  const auto whole = [&](int inputs, const std::string& module, int rows) {
    return layer.projection(inputs, std::array{LayerBlueprint::Module{module, rows}}, experts.shared_bias);
  };
  const Wire x = layer.norm("norm");
  const Wire inner = expand(model, layer, x, experts.shared, std::exchange(experts.shared_width, 0));
  const Wire narrow = layer.append({whole(x.width, "mixer.fc1_latent_proj", latent), x.value}, latent);
  const Wire mixed =
      layer.append({.op = layer.mixture(experts, latent), .input = narrow.value, .side = x.value}, latent);
  layer.add({whole(latent, "mixer.fc2_latent_proj", x.width), mixed.value, Value::hidden});
  layer.add(inner, experts.shared + ".down_proj", experts.shared_bias);
}

void pass_over_others(Keys& keys) {
  // transformers reads none of these, or only to start training or to choose its kernels.
  keys.pass_over_words(
      "expand chunk_size time_step_min time_step_max time_step_floor rescale_prenorm_residual "
      "use_mamba_kernels "
      "num_logits_to_keep mamba_ssm_cache_dtype moe_shared_expert_overlap rope_theta partial_rotary_factor "
      "norm_eps "
      "num_nextn_predict_layers mtp_layers_block_type mtp_hybrid_override_pattern");
  // A model may lack a kind of layer.
  keys.pass_over_words(
      "n_routed_experts num_experts_per_tok moe_intermediate_size moe_shared_expert_intermediate_size "
      "moe_latent_size "
      "norm_topk_prob routed_scaling_factor n_group topk_group mlp_bias num_attention_heads "
      "num_key_value_heads head_dim");
  const Json unlimited = Json::Object{{"__float__", "Infinity"}};
  keys.pass_over_at({{"mamba_hidden_act", "silu"},
                     {"mlp_hidden_act", "relu2"},
                     {"mamba_proj_bias", false},
                     {"residual_in_fp32", false},
                     {"n_shared_experts", 1},
                     {"time_step_limit", Json::Array{Json{0.0}, unlimited}},
                     {"time_step_limit", Json::Array{Json{0}, unlimited}}});
}

}  // namespace

void families::nemotron_h(Blueprint& model) {
  Keys& keys = model.keys;
  const std::string pattern = read_pattern(keys);
  const auto epsilon = keys.get<double>("layer_norm_epsilon", 1e-5);
  if (keys.get<double>("rms_norm_eps", epsilon) != epsilon)
    fail("rms_norm_eps and layer_norm_epsilon differ");
  const int head_dim = keys.get<int>("attention_head_dim", 128);
  model.begin({{"num_hidden_layers", pattern.size()},
               {"rms_norm_eps", epsilon},
               {"head_dim", head_dim},
               {"num_key_value_heads", 8},
               {"intermediate_size", 21504},
               {"max_position_embeddings", 4096},
               {"n_routed_experts", 8},
               {"num_experts_per_tok", 2},
               {"moe_intermediate_size", 7688}},
              NormWeight::plain, {"embeddings", "norm_f"});
  model.gate = {};
  model.activation = ValueChange::squared_relu();
  model.refuse_windows();

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    if (pattern[i] == 'M') recur(model, layer);
    if (pattern[i] == '*') attend(model, layer);
    if (pattern[i] == 'E') mix_experts(model, layer);
    if (pattern[i] != '-') continue;
    layer.add(expand(model, layer, layer.norm("norm"), "mixer", model.intermediate), "mixer.down_proj",
              keys.get<bool>("mlp_bias", false));
  }
  pass_over_others(keys);
}

}  // namespace kjit::models
