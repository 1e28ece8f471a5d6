// Phi-3 and Phi-4: Llama with its projections stored joined, and perhaps a window.

#include "model/families/table.hpp"

namespace kjit::models {

void families::phi3(Blueprint& model) {
  model.begin({{"rms_norm_eps", 1e-5},
               {"max_position_embeddings", 4096},
               {"original_max_position_embeddings", 4096},
               {"partial_rotary_factor", 1}});
  model.rope_spellings = {{"su", "longrope"}, {"yarn", "longrope"}};
  model.keys.pass_over_at({{"full_attn_mod", 1}, {"interpolate_factor", 1}, {"interpolate_factor", 1.0}});
  model.keys.refuse("layer_types");
  Attention attention = model.read_attention();
  attention.window = model.read_windows([](int /*layer*/) { return true; })[0];

  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer = model.layer(i);
    const auto heads =
        layer.project(layer.norm("input_layernorm"), {{"self_attn.qkv_proj", attention.inputs()}});
    layer.add(layer.mix(heads, attention), "self_attn.o_proj");
    const auto inner = layer.project(layer.norm("post_attention_layernorm"),
                                     {{"mlp.gate_up_proj", 2 * model.intermediate}}, false, model.gate);
    layer.add(inner, "mlp.down_proj");
  }
}

}  // namespace kjit::models
