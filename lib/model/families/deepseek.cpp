// DeepSeek V2 and V3: latent attention, and after the first layers experts in groups, beside shared ones.
// Kimi K2 and GLM-4.7-Flash have the form of V3.

#include <algorithm>
#include <cmath>

#include "model/families/table.hpp"
#include "ops/experts/route_experts.hpp"

namespace kjit::models {
namespace {

constexpr double inner_epsilon = 1e-6;  // whatever the config says

Json::Object defaults_with(Json::Object own) {
  for (const auto& [key, usual] : {std::pair{"kv_lora_rank", 512},
                                   {"q_lora_rank", 1536},
                                   {"qk_nope_head_dim", 128},
                                   {"qk_rope_head_dim", 64},
                                   {"v_head_dim", 128}}) {
    if (std::ranges::count(own, key, &Json::Object::value_type::first) == 0) own.emplace_back(key, usual);
  }
  return own;
}

/// A scaled rotation sharpens the scores too.
double score_factor(Blueprint& model) {
  Keys rope{model.keys.object(rope_key(model))};
  const auto weight = rope.get<double>("mscale_all_dim", 0);
  if (weight == 0 || rope.word("rope_type", rope.word("type", "default")) == "default") return 1;
  return std::pow(1 + 0.1 * weight * std::log(std::max(rope.get<double>("factor"), 1.0)), 2);
}

Mla read_latent(Blueprint& model) {
  Keys& keys = model.keys;
  Mla latent{{.query_heads = keys.count("num_attention_heads", 1024), .kv_heads = 1}};
  if (keys.get<int>("num_key_value_heads", latent.query_heads) != latent.query_heads)
    fail("num_key_value_heads: latent attention needs as many as num_attention_heads");
  latent.plain_dim = keys.count("qk_nope_head_dim", 1024);
  latent.rotary_dim = keys.count("qk_rope_head_dim", 1024);
  latent.value_dim = keys.count("v_head_dim", 1024);
  latent.head_dim = keys.count("kv_lora_rank", 4096) + latent.rotary_dim;
  keys.pass_over_at({{"head_dim", latent.rotary_dim}, {"qk_head_dim", latent.query_dim()}});
  latent.rotation = read_rotation(model, latent.rotary_dim);
  if (!latent.rotation.far_frequencies.empty()) fail("longrope is not supported for this model_type");
  latent.scale = score_factor(model) / std::sqrt(latent.query_dim());
  return latent;
}

void attend(Blueprint& model, LayerBlueprint& layer, Mla latent) {
  const auto norm = [&](std::string_view name, int width) {
    return Norm{layer.tensor(name, {width}), NormWeight::plain, inner_epsilon};
  };
  const bool bias = model.keys.get<bool>("attention_bias", false);
  const int query_rows = latent.query_heads * latent.query_dim();
  if (model.keys.find("q_lora_rank") != nullptr) {
    const int rank = model.keys.count("q_lora_rank", max_width);
    latent.query_norm = norm("self_attn.q_a_layernorm.weight", rank);
    latent.query =
        layer.projection(rank, std::array{LayerBlueprint::Module{"self_attn.q_b_proj", query_rows}});
  } else if (bias) {
    fail("attention_bias is not supported without a q_lora_rank");
  }
  latent.latent_norm = norm("self_attn.kv_a_layernorm.weight", latent.latent_dim());
  const Dims shape{latent.query_heads * (latent.plain_dim + latent.value_dim), latent.latent_dim()};
  latent.expansion =
      std::make_shared<Source>(Source{.parts = {{layer.name_of("self_attn.kv_b_proj.weight"), shape, true}},
                                      .shape = shape,
                                      .widened = true});

  const auto heads =
      layer.project(layer.norm("input_layernorm"),
                    {{latent.query ? "self_attn.q_a_proj" : "self_attn.q_proj", latent.first_latent()},
                     {"self_attn.kv_a_proj_with_mqa", latent.head_dim}},
                    bias);
  layer.add(layer.mix(heads, latent), "self_attn.o_proj", bias);
}

void read_groups(Keys& keys, RouteExpertsSpec& routing) {
  routing.groups = keys.count("n_group", 32);
  routing.top_groups = keys.count("topk_group", routing.groups);
  blaming("n_group and topk_group", [&] { ops::Definition<RouteExpertsSpec>::plan(routing, Arch::sm_80); });
}

/// For each layer, and then for the one that predicts a further token.
std::vector<bool> read_first_dense(Blueprint& model) {
  std::vector<bool> dense(model.layers() + 1);
  std::fill_n(dense.begin(), std::clamp(model.keys.get<int>("first_k_dense_replace"), 0, model.layers() + 1),
              true);
  return dense;
}

void describe(Blueprint& model, ExpertsBlueprint experts, bool interleaved, const std::vector<bool>& dense) {
  Keys& keys = model.keys;
  Mla latent = read_latent(model);
  latent.interleaved = interleaved;
  model.refuse_windows();
  experts.routing.scale = keys.get<double>("routed_scaling_factor");
  ops::require_positive("routed_scaling_factor", experts.routing.scale);
  experts.shared = "mlp.shared_experts";
  experts.shared_width = keys.count("n_shared_experts", max_width / experts.width) * experts.width;
  keys.pass_over({"aux_loss_alpha", "seq_aux", "ep_size"});
  model.config.prediction_layers =
      std::max(keys.get<int>("num_nextn_predict_layers", 0), keys.get<int>("num_mtp_layers", 0));
  keys.pass_over_at({{"moe_layer_freq", 1}});

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attend(model, layer, latent);
    dense[i] ? layer.mlp(experts.shared_bias) : layer.experts(experts);
  }
  LayerBlueprint mtp = model.mtp(fmt::format("model.layers.{}.", model.layers()),
                                 {"enorm", "hnorm", "eh_proj", "", "shared_head.norm"});
  attend(model, mtp, latent);
  dense.back() ? mtp.mlp(experts.shared_bias) : mtp.experts(experts);
}

void describe_v3(Blueprint& model, const std::vector<bool>& dense) {
  Keys& keys = model.keys;
  ExpertsBlueprint experts =
      model.read_experts({"n_routed_experts", "num_local_experts"}, "moe_intermediate_size");
  experts.routing.sigmoid = experts.routing.bias = true;
  experts.routing.normalize = keys.get<bool>("norm_topk_prob", false);
  experts.routing.group_best = 2;
  read_groups(keys, experts.routing);
  keys.pass_over_at({{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}});
  describe(model, experts, keys.get<bool>("rope_interleave", false), dense);
}

}  // namespace

void families::deepseek_v2(Blueprint& model) {
  Keys& keys = model.keys;
  model.begin(defaults_with({{"n_routed_experts", 64},
                             {"n_shared_experts", 2},
                             {"routed_scaling_factor", 1.0},
                             {"first_k_dense_replace", 0}}));
  ExpertsBlueprint experts = model.read_experts({"n_routed_experts", "num_experts"}, "moe_intermediate_size");
  experts.shared_bias = keys.get<bool>("mlp_bias", false);
  const std::string method = keys.word("topk_method", "greedy");
  if (method == "group_limited_greedy") {
    read_groups(keys, experts.routing);
  } else if (method != "greedy") {
    fail("the topk_method {} is not supported; greedy and group_limited_greedy are", quote(method));
  }
  keys.pass_over({"n_group", "topk_group"});
  keys.pass_over_at({{"scoring_func", "softmax"}, {"norm_topk_prob", false}});
  describe(model, experts, true, read_first_dense(model));
}

void families::deepseek_v3(Blueprint& model) {
  model.begin(defaults_with({{"num_key_value_heads", 128},
                             {"n_routed_experts", 256},
                             {"num_experts_per_tok", 8},
                             {"moe_intermediate_size", 2048},
                             {"n_shared_experts", 1},
                             {"routed_scaling_factor", 2.5},
                             {"first_k_dense_replace", 3},
                             {"n_group", 8},
                             {"topk_group", 4},
                             {"norm_topk_prob", true},
                             {"rope_interleave", true}}));
  describe_v3(model, read_first_dense(model));
}

void families::kimi_k2(Blueprint& model) { deepseek_v3(model); }

void families::glm4_moe_lite(Blueprint& model) {
  model.begin(defaults_with({{"num_key_value_heads", 20},
                             {"q_lora_rank", 768},
                             {"qk_nope_head_dim", 192},
                             {"v_head_dim", 256},
                             {"n_routed_experts", 64},
                             {"num_experts_per_tok", 4},
                             {"moe_intermediate_size", 1536},
                             {"n_shared_experts", 1},
                             {"routed_scaling_factor", 1.8},
                             {"n_group", 1},
                             {"topk_group", 1},
                             {"norm_topk_prob", true},
                             {"rope_interleave", true},
                             {"rms_norm_eps", 1e-5}}));
  model.keys.pass_over_at({{"first_k_dense_replace", 1}, {"partial_rotary_factor", 1.0}});
  std::vector<bool> dense =
      model.read_kinds("mlp_layer_types", {"sparse", "dense"}, [](int layer) { return layer == 0; });
  dense.push_back(false);
  describe_v3(model, dense);
}

}  // namespace kjit::models
