// Gemma 4's text models. Beside Gemma 3's form, the full layers have larger heads, values are normalised, and
// the hidden state is rescaled after each layer. Some sizes have experts beside the MLP, an input for each
// layer, or layers that read earlier ones' keys.

#include <charconv>
#include <cmath>

#include "model/families/table.hpp"

namespace kjit::models {
namespace {

using Wire = LayerBlueprint::Wire;
using Module = LayerBlueprint::Module;

Json::Object defaults_with(Json::Object own) {
  const Json::Object sliding{{"rope_theta", 1e4}};
  const Json::Object full{
      {"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}};
  own.insert(own.end(),
             {{"vocab_size", 262144},
              {"hidden_size", 2304},
              {"intermediate_size", 9216},
              {"num_hidden_layers", 30},
              {"num_attention_heads", 8},
              {"num_key_value_heads", 4},
              {"head_dim", 256},
              {"hidden_activation", "gelu_pytorch_tanh"},
              {"tie_word_embeddings", true},
              {"rope_parameters", Json::Object{{"sliding_attention", sliding}, {"full_attention", full}}}});
  return own;
}

/// What each layer has in place of the config's own sizes.
std::vector<Json> read_layer_configs(Blueprint& model, const std::vector<bool>& slides,
                                     bool values_from_keys) {
  Keys& keys = model.keys;
  model.reads_layer_configs = true;
  Json::Object full{{"head_dim", keys.count("global_head_dim", 1024, 512)}};
  if (const auto heads = keys.maybe<int>("num_global_key_value_heads"); heads && values_from_keys)
    full.emplace_back("num_key_value_heads", *heads);
  std::vector<Json> all(slides.size(), Json::Object{});
  for (std::size_t i = 0; i < all.size() && keys.is_default("per_layer_config"); ++i) {
    if (!slides[i]) all[i] = full;
  }
  for (const auto& [index, own] : keys.object("per_layer_config").object()) {
    std::size_t layer = all.size();
    const char* end = index.data() + index.size();
    if (std::from_chars(index.data(), end, layer).ptr != end || layer >= all.size())
      fail("per_layer_config: there is no layer {}", quote(index));
    all[layer] = own;
  }
  return all;
}

std::vector<Attention> read_attentions(Blueprint& model) {
  Keys& keys = model.keys;
  std::vector<bool> slides =
      model.read_layer_types("sliding_attention", [](int layer) { return (layer + 1) % 6 != 0; });
  const std::vector<int> windows = model.read_windows([&](int layer) { return slides[layer]; });
  slides.back() = false;
  const bool values_from_keys = keys.get<bool>("attention_k_eq_v", false);
  const std::vector<Json> configs = read_layer_configs(model, slides, values_from_keys);
  const int borrowing = keys.get<int>("num_kv_shared_layers", 0);
  ops::require_range("num_kv_shared_layers", borrowing, 0, model.layers() - 1);
  Keys by_type{keys.object("rope_parameters")};
  by_type.pass_over({"sliding_attention", "full_attention"});
  blaming("rope_parameters", [&] { by_type.finish(); });

  std::vector<Attention> all(model.layers(), model.read_attention(false));
  std::array<std::optional<int>, 2> latest;
  for (int i = 0; i < model.layers(); ++i) {
    Attention& own = all[i];
    blaming("per_layer_config", [&] {
      Keys sizes{configs[i]};
      own.head_dim = sizes.count("head_dim", 1024, own.head_dim);
      own.kv_heads = sizes.count("num_key_value_heads", 1024, own.kv_heads);
      ops::require_groups("num_attention_heads", own.query_heads, "num_key_value_heads", own.kv_heads);
      sizes.finish();
    });
    const std::string_view type = slides[i] ? "sliding_attention" : "full_attention";
    own.rotation = rotation_from(model, own.head_dim, by_type.object(type), type,
                                 by_type.object(type).at("rope_theta").number());
    own.scale = 1;
    own.window = slides[i] ? windows[i] : 0;
    own.normalizes_values = true;
    own.values_from_keys = values_from_keys && !slides[i];
    if (i < model.layers() - borrowing) {
      latest.at(slides[i] ? 1 : 0) = i;
      continue;
    }
    own.lender = latest.at(slides[i] ? 1 : 0);
    if (!own.lender || all[*own.lender].head_dim != own.head_dim || all[*own.lender].kv_heads != own.kv_heads)
      fail("num_kv_shared_layers: no earlier layer has keys for layer {}", i);
  }
  return all;
}

void attend(Blueprint& model, LayerBlueprint& layer, Attention attention) {
  std::vector<Module> modules{{"self_attn.q_proj", attention.query_rows()}};
  attention.query_norm = model.norm(layer.name_of("self_attn.q_norm"), attention.head_dim);
  if (attention.lender) {
    for (const char* name : {"k_proj.", "v_proj.", "k_norm."})
      model.config.spare_modules.push_back(
          layer.name_of("self_attn.").substr(std::string_view{"model."}.size()) + name);
  } else {
    attention.key_norm = layer.tensor("self_attn.k_norm.weight", {attention.head_dim});
    modules.push_back({"self_attn.k_proj", attention.key_rows()});
    if (!attention.values_from_keys) modules.push_back({"self_attn.v_proj", attention.key_rows()});
  }
  const bool bias = model.keys.get<bool>("attention_bias", false);
  const Wire heads = layer.project(layer.norm("input_layernorm"), modules, bias);
  layer.add(layer.mix(heads, attention), "self_attn.o_proj", bias, "post_attention_layernorm");
}

void add_beside_experts(Blueprint& model, LayerBlueprint& layer, Wire inner) {
  ExpertsBlueprint experts =
      model.read_experts({"num_experts", "num_experts"}, "moe_intermediate_size", "top_k_experts");
  experts.routing.normalize = experts.routing.scales = true;
  experts.module = "";
  experts.router = "router.proj";
  const int hidden = model.config.hidden;
  Moe mixture = layer.mixture(experts, hidden);
  mixture.router.change = ValueChange::times(1 / std::sqrt(hidden));
  mixture.scales = layer.tensor("router.per_expert_scale", {experts.routing.experts}, DType::f32);

  const Wire dense = layer.norm(layer.contract(inner, "mlp.down_proj"), "post_feedforward_layernorm_1");
  const Norm for_router{layer.tensor("router.scale", {hidden}), NormWeight::plain,
                        model.config.head.norm.epsilon};
  const Wire routed = layer.append({for_router, Value::hidden}, hidden);
  const Wire x = layer.norm("pre_feedforward_layernorm_2");
  const Wire mixed = layer.append({.op = mixture, .input = x.value, .side = routed.value}, hidden);
  const Wire sparse = layer.norm(mixed, "post_feedforward_layernorm_2");
  layer.add({.op = model.norm(layer.name_of("post_feedforward_layernorm"), hidden),
             .input = dense.value,
             .side = sparse.value});
}

/// Each layer has its own rows of one projection, and its own columns of one table.
void add_own_input(Blueprint& model, LayerBlueprint& layer, int index, const Norm& norm) {
  const ModelConfig& config = model.config;
  const auto width = static_cast<int>(norm.weight->shape[0]);
  const Module rows{"per_layer_model_projection", width,          true, "model.per_layer_model_projection",
                    model.layers() * width,       {index * width}};
  Projection projection = layer.projection(config.hidden, {&rows, 1});
  projection.change = ValueChange::times(1 / std::sqrt(config.hidden));
  const Dims shape{config.vocabulary, width};
  const Source::Part whole{"model.embed_tokens_per_layer.weight",
                           {config.vocabulary, model.layers() * width}};
  const Source table{{{layer.name_of("embed_tokens_per_layer.weight"),
                       shape,
                       true,
                       std::make_shared<Source::Part>(whole),
                       0,
                       {index, 1, model.layers()}}},
                     shape};
  const TokenGate gate{
      config.lookup, projection, norm, {std::make_shared<Source>(table), std::sqrt(width)}, model.gate};

  const auto apply = [&](Wire x, const std::string& module, int outputs) {
    return layer.append({layer.projection(x.width, std::array{Module{module, outputs}}), x.value}, outputs);
  };
  const Wire gated = layer.mix(apply({Value::hidden, config.hidden}, "per_layer_input_gate", width), gate);
  const Wire y = apply(gated, "per_layer_projection", config.hidden);
  layer.add({model.norm(layer.name_of("post_per_layer_input_norm"), config.hidden), y.value, Value::hidden});
}

void describe(Blueprint& model, bool has_experts, int own_width) {
  Keys& keys = model.keys;
  ModelConfig& config = model.config;
  if (keys.word("use_bidirectional_attention", "vision") != "vision")
    fail("use_bidirectional_attention is supported for vision alone");
  config.lookup.scale = std::sqrt(config.hidden);
  config.head.cap = model.read_cap("final_logit_softcapping");
  const std::vector<Attention> attentions = read_attentions(model);
  const bool doubles = keys.get<bool>("use_double_wide_mlp", false);
  const Norm own_norm = model.norm("model.per_layer_projection_norm", own_width);
  keys.pass_over({"vocab_size_per_layer_input", "num_experts", "top_k_experts", "moe_intermediate_size"});

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    attend(model, layer, attentions[i]);
    const int width = model.intermediate * (doubles && attentions[i].lender ? 2 : 1);
    const Wire inner = layer.project(layer.norm("pre_feedforward_layernorm"),
                                     {{"mlp.gate_proj", width}, {"mlp.up_proj", width}}, false, model.gate);
    has_experts ? add_beside_experts(model, layer, inner)
                : layer.add(inner, "mlp.down_proj", false, "post_feedforward_layernorm");
    if (own_width > 0) add_own_input(model, layer, i, own_norm);
    std::get<Norm>(layer.last().op).rescale = layer.tensor("layer_scalar", {1}, DType::f32);
  }
}

}  // namespace

void families::gemma4(Blueprint& model) {
  Keys& keys = model.keys;
  model.begin(defaults_with({{"sliding_window", 512}, {"max_position_embeddings", 131072}}));
  const int own_width = keys.get<int>("hidden_size_per_layer_input", 256);
  ops::require_range("hidden_size_per_layer_input", own_width, 0, 4096);
  if (own_width > 0 && keys.get<int>("vocab_size_per_layer_input", 262144) != model.config.vocabulary)
    fail("vocab_size_per_layer_input must be the vocab_size");
  describe(model, keys.get<bool>("enable_moe_block", false), own_width);
}

void families::gemma4_unified(Blueprint& model) {
  model.begin(defaults_with({{"sliding_window", 1024}, {"max_position_embeddings", 262144}}));
  model.keys.pass_over_at({{"enable_moe_block", false}, {"hidden_size_per_layer_input", 0}});
  describe(model, false, 0);
}

}  // namespace kjit::models
