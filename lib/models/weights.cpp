#include "models/weights.hpp"

#include <fmt/core.h>

namespace kjit::models {
namespace {

Source vector_of(const std::string& name, int size, DType dtype = DType::bf16) {
  return {{{name, {size}}}, {size}, dtype};
}

/// Layers that read the same input, as one.
Projection<Source> joined(const std::string& prefix,
                          std::initializer_list<std::pair<const char*, int>> layers, int inputs,
                          bool bias = false) {
  Projection<Source> projection;
  int all_rows = 0;
  for (const auto& [name, rows] : layers) {
    projection.weight.parts.push_back({prefix + name + ".weight", {rows, inputs}});
    if (bias) projection.bias.parts.push_back({prefix + name + ".bias", {rows}});
    all_rows += rows;
  }
  projection.weight.shape = {padded_rows(all_rows), inputs};
  projection.bias.shape = {padded_rows(all_rows)};
  return projection;
}

void add_attention(LayerWeights<Source>& layer, const std::string& prefix, const AttentionShape& shape,
                   int hidden) {
  layer.mixer_in = joined(
      prefix, {{"q_proj", shape.query_rows()}, {"k_proj", shape.key_rows()}, {"v_proj", shape.key_rows()}},
      hidden, shape.input_bias);
  layer.mixer_out = joined(prefix, {{"o_proj", hidden}}, shape.outputs(), shape.output_bias);
  if (!shape.head_norms) return;
  layer.query_norm = vector_of(prefix + "q_norm.weight", shape.head_dim);
  layer.key_norm = vector_of(prefix + "k_norm.weight", shape.head_dim);
}

void add_delta(LayerWeights<Source>& layer, const std::string& prefix, const DeltaShape& shape, int hidden) {
  layer.mixer_in = joined(prefix,
                          {{"in_proj_qkv", shape.channels()},
                           {"in_proj_z", shape.outputs()},
                           {"in_proj_a", shape.value_heads},
                           {"in_proj_b", shape.value_heads}},
                          hidden);
  layer.mixer_out = joined(prefix, {{"out_proj", hidden}}, shape.outputs());
  layer.taps = {.parts = {{prefix + "conv1d.weight", {shape.channels(), 1, shape.conv_width}}},
                .shape = {shape.conv_width, shape.channels()},
                .transposed = true};
  layer.a_log = vector_of(prefix + "A_log", shape.value_heads, DType::f32);
  layer.dt_bias = vector_of(prefix + "dt_bias", shape.value_heads, DType::f32);
  layer.output_norm = vector_of(prefix + "norm.weight", shape.value_dim, DType::f32);
}

}  // namespace

Weights<Source> sources_of(const ModelConfig& config, const std::string& prefix) {
  Weights<Source> sources{
      .embedding = joined(prefix, {{"embed_tokens", config.vocabulary}}, config.hidden).weight,
      .norm = vector_of(prefix + "norm.weight", config.hidden)};
  if (!config.tied) sources.head = joined("", {{"lm_head", config.vocabulary}}, config.hidden).weight;
  for (const Mixer mixer : config.layers) {
    const std::string own = fmt::format("{}layers.{}.", prefix, sources.layers.size());
    LayerWeights<Source>& layer = sources.layers.emplace_back();
    layer.mixer_norm = vector_of(own + "input_layernorm.weight", config.hidden);
    if (mixer == Mixer::attention) add_attention(layer, own + "self_attn.", config.attention, config.hidden);
    if (mixer == Mixer::delta) add_delta(layer, own + "linear_attn.", config.delta, config.hidden);
    layer.mlp_norm = vector_of(own + "post_attention_layernorm.weight", config.hidden);
    layer.mlp_in =
        joined(own + "mlp.", {{"gate_proj", config.intermediate}, {"up_proj", config.intermediate}},
               config.hidden, config.mlp_bias);
    layer.mlp_out =
        joined(own + "mlp.", {{"down_proj", config.hidden}}, config.intermediate, config.mlp_bias);
  }
  return sources;
}

void for_each_part(const Weights<Source>& sources, const std::function<void(const Source::Part&)>& visit) {
  load_weights(sources, [&](const Source& source) {
    for (const Source::Part& part : source.parts) visit(part);
    return true;
  });
}

}  // namespace kjit::models
