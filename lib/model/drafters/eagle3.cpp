// EAGLE-3: one layer, whose attention reads the next token's embedding beside a mix of the target's states.

#include "model/drafters/drafter_blueprint.hpp"

namespace kjit::models {
namespace {

Layer read_states(DrafterBlueprint& own) {
  const int layers = static_cast<int>(own.target.layers.size());
  const int middle = layers / 2;
  Gather taps = own.read_taps({std::min(layers, 2) - 1.0, middle - 1.0, layers - 4.0});
  for (std::size_t i = 0; own.get<bool>("fc_norm", false) && i < taps.parts.size(); ++i)
    taps.parts[i].norm = own.model.norm(fmt::format("fc_norm.{}", i), own.target.hidden);
  Layer states;
  Value x = append(states, taps);
  if (own.get<bool>("norm_before_fc", false))
    x = append(states, own.model.norm("input_norm", taps.outputs()), x);
  append(states, own.join(taps), x);
  return states;
}

}  // namespace

DrafterConfig describe_eagle3(const Json& json, const ModelConfig& target, const DrafterTensors& tensors) {
  using enum Gather::From;
  DrafterBlueprint own{json, "eagle_config", target, tensors};
  Blueprint& model = own.model;
  if (model.layers() != 1) fail("num_hidden_layers: EAGLE-3 is supported with 1, got {}", model.layers());
  if (!own.get<bool>("use_aux_hidden_state", true)) fail("use_aux_hidden_state: false is not supported");
  const Layer states = read_states(own);

  const int width = model.config.hidden;
  Layer& steps = model.config.layers[0];
  LayerBlueprint layer{model, steps, tensors.has("midlayer.hidden_norm.weight") ? "midlayer." : "layers.0."};
  const Norm state_norm = own.norm(layer.name_of("hidden_norm"));
  steps.push_back(
      {Gather{{{previous, width, own.get<bool>("norm_before_residual", false) ? state_norm : Norm{}}}},
       Value::hidden, Value::hidden});
  const Gather both{{{table, width, own.norm(layer.name_of("input_layernorm")), model.config.lookup.table},
                     {previous, width, state_norm}}};

  Attention attention = model.read_attention();
  attention.window = model.read_windows([](int /*layer*/) { return false; })[0];
  const bool bias = model.keys.get<bool>("attention_bias", false);
  const bool head_norms = model.keys.word("model_type", "llama") == "qwen3";
  layer.add(layer.attend({append(steps, both), 2 * width}, attention, bias, head_norms), "self_attn.o_proj",
            bias);
  layer.mlp(model.keys.get<bool>("mlp_bias", false));

  const Norm kept = own.get<bool>("norm_output", false) ? model.config.head.norm : Norm{};
  own.finish();
  make_chain(own.drafter, states, kept, tensors);
  return own.drafter;
}

}  // namespace kjit::models
