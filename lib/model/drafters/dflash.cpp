// DFlash: Qwen3's layers fill in a block of masks at once, over keys that come from the target's states.
// DSpark adds a Markov head and a confidence head.

#include <cmath>

#include "model/drafters/drafter_blueprint.hpp"

namespace kjit::models {
namespace {

using enum Gather::From;

Weight matrix(const std::string& name, int rows, int inputs) {
  return std::make_shared<Source>(Source{{{name, {rows, inputs}}}, {padded_rows(rows), inputs}});
}

/// A head on some vectors, with no layer between.
ModelConfig head_on(const Gather& parts, const std::string& name, int rows, const ModelConfig& target) {
  return {.vocabulary = rows,
          .hidden = parts.outputs(),
          .max_positions = target.max_positions,
          .layers = {{{parts, Value::hidden, Value::hidden}}},
          .head = {{}, matrix(name, rows, parts.outputs())}};
}

void read_dspark(DrafterBlueprint& own) {
  const ModelConfig& config = own.model.config;
  const int rank = own.get<int>("markov_rank", 0);
  ops::require_range("markov_rank", rank, 0, max_width);
  ops::require_multiple("markov_rank", rank, 8);
  if (const std::string type = own.keys_with("markov_head_type").word("markov_head_type", "vanilla");
      type != "vanilla")
    fail("the markov_head_type {} is not supported; vanilla is", quote(type));
  const Gather::Part token{
      table, rank, {}, matrix("markov_head.markov_w1.weight", own.model.keys.get<int>("vocab_size"), rank)};
  if (rank > 0)
    own.drafter.markov = head_on({{token}}, "markov_head.markov_w2.weight", config.vocabulary, own.target);

  Gather features{{{tap, config.hidden, config.head.norm}}};
  if (own.get<bool>("confidence_head_with_markov", true) && rank > 0) features.parts.push_back(token);
  if (!own.get<bool>("enable_confidence_head", false)) return;
  own.drafter.confidence = head_on(features, "confidence_head.proj.weight", 1, own.target);
  own.drafter.confidence_bias = own.tensors.numbers("confidence_head.proj.bias", 1)[0];
}

void read_block(DrafterBlueprint& own, bool from_anchor) {
  DrafterConfig& drafter = own.drafter;
  ModelConfig& config = own.model.config;
  drafter.block = own.keys_with("block_size").count("block_size", 1024, 16);
  drafter.first_scoring = own.get<bool>("sample_from_anchor", from_anchor) ? 0 : 1;
  ops::require_range("block_size", drafter.block, 1 + drafter.first_scoring, 1024);
  drafter.mask_token = own.get<int>("mask_token_id");
  ops::require_range("mask_token_id", drafter.mask_token, 0, config.lookup.table->rows() - 1);
  config.lookup.scale = own.get<double>("input_embedding_scale", 1);
  drafter.logit_scale = own.get<double>("output_multiplier", 1);
  ops::require_positive("output_multiplier", drafter.logit_scale);
  config.head.cap = ScoreChange::soft_cap(std::max(own.get<double>("final_logit_softcapping", 0), 0.0) /
                                          drafter.logit_scale);
}

/// Spread evenly, as z-lab's code does for a config that names none.
std::vector<double> usual_taps(int count, int layers) {
  const int middle = layers / 2;
  if (count == 1) return {static_cast<double>(middle)};
  std::vector<double> taps(count);
  for (int i = 0; i < count; ++i)
    taps[i] = std::min(std::nearbyint(1 + i * (layers - 4.0) / (count - 1)), layers - 1.0);
  return taps;
}

void describe_layers(DrafterBlueprint& own) {
  Blueprint& model = own.model;
  Attention attention = model.read_attention();
  const std::vector<int> windows = model.read_windows([](int /*layer*/) { return false; });
  const std::vector<bool> slides =
      model.read_layer_types("sliding_attention", [](int /*layer*/) { return false; });
  const bool sliding_is_causal = !own.get<bool>("sliding_window_non_causal", false);
  for (int i = 0; i < model.layers(); ++i) {
    LayerBlueprint layer{model, model.config.layers[i], fmt::format("layers.{}.", i)};
    attention.window = windows[i];
    attention.sight =
        own.get<bool>("is_causal", slides[i] && sliding_is_causal) ? Sight::causal : Sight::both_ways;
    layer.attention(attention, model.keys.get<bool>("attention_bias", false), true);
    layer.mlp();
  }
}

/// Every layer's keys and values are projected from one vector.
void describe_context(DrafterBlueprint& own, const Gather& taps) {
  const ModelConfig& draft = own.drafter.draft;
  ModelConfig& context = own.drafter.context = {.hidden = draft.hidden,
                                                .max_positions = draft.max_positions,
                                                .near_positions = draft.near_positions,
                                                .layers = {{}}};
  Layer& steps = context.layers[0];
  const Value joined = append(steps, own.join(taps), append(steps, taps));
  const Value x = append(steps, own.norm("hidden_norm"), joined);
  for (std::size_t i = 0; i < draft.layers.size(); ++i) {
    Attention attention = *std::ranges::find_if(draft.layers[i], &Step::as<Attention>)->as<Attention>();
    attention.query_heads = 0;
    attention.sight = Sight::none;
    LayerBlueprint layer{own.model, steps, fmt::format("layers.{}.self_attn.", i)};
    const bool bias = own.model.keys.get<bool>("attention_bias", false);
    const int rows = attention.key_rows();
    append(steps, attention,
           layer.project({x, draft.hidden}, {{"k_proj", rows}, {"v_proj", rows}}, bias).value);
  }
  context.pack(own.tensors.packing_of);
}

}  // namespace

DrafterConfig describe_dflash(const Json& json, const ModelConfig& target, const DrafterTensors& tensors) {
  DrafterBlueprint own{json, "dflash_config", target, tensors};
  const bool is_deepspecs = json.find("target_layer_ids") != nullptr && json.find("markov_rank") != nullptr;
  const int layers = static_cast<int>(target.layers.size());
  Gather taps =
      own.read_taps(own.is_speculators ? std::vector<double>{} : usual_taps(own.model.layers(), layers));
  for (Gather::Part& part :
       taps.parts) {  // z-lab's code reads transformers' states, whose last has had the norm
    if (own.drafter.taps[part.tap] == layers - 1 && !own.is_speculators && !is_deepspecs)
      part.norm = target.head.norm;
  }
  describe_layers(own);
  read_block(own, is_deepspecs);
  read_dspark(own);
  own.finish();
  describe_context(own, taps);
  return own.drafter;
}

}  // namespace kjit::models
