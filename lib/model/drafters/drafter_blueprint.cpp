#include "model/drafters/drafter_blueprint.hpp"

#include <cmath>

namespace kjit::models {
namespace {

constexpr int most_padding = 1024;

const Json& layer_config_of(const Json& json) {
  return json.find("speculators_model_type") != nullptr ? json.at("transformer_layer_config") : json;
}

/// Under its stored name.
Weight renamed(const Weight& weight, const std::string& name) {
  Source own = *weight;
  own.parts[0].name = name;
  return std::make_shared<Source>(std::move(own));
}

}  // namespace

DrafterBlueprint::DrafterBlueprint(const Json& json, std::string_view section, const ModelConfig& its_target,
                                   const DrafterTensors& its_tensors)
    : target{its_target},
      tensors{its_tensors},
      is_speculators{&layer_config_of(json) != &json},
      model{layer_config_of(json), false},
      outer_{json},
      section_{section},
      own_{top().object(section)} {
  const std::string type = model.keys.word("model_type", "llama");
  if (type != "llama" && type != "qwen3")
    fail("a drafter's model_type {} is not supported; llama and qwen3 are", quote(type));
  model.begin(type == "qwen3" ? Json::Object{{"use_sliding_window", false}, {"head_dim", 128}}
                              : Json::Object{});
  require_fit();
  choose_table_and_head();
  model.config.head.norm = norm("norm");
}

Keys& DrafterBlueprint::keys_with(std::string_view key) {
  top().pass_over({key});
  return own_.find(key) != nullptr ? own_ : top();
}

void DrafterBlueprint::require_fit() {
  const auto require = [](std::string_view key, int own, std::int64_t expected, int slack = 0) {
    if (std::abs(own - expected) > slack)
      fail("it was made for another model: its {} is {}, and the model has {}", key, own, expected);
  };
  const bool is_wider = top().find("target_hidden_size") != nullptr;
  require(is_wider ? "target_hidden_size" : "hidden_size",
          get<int>("target_hidden_size", model.config.hidden), target.hidden);
  require("vocab_size", model.config.vocabulary, target.vocabulary, most_padding);
  require("num_target_layers", get<int>("num_target_layers", target.layers.size()),
          std::ssize(target.layers));
}

void DrafterBlueprint::choose_table_and_head() {
  ModelConfig& config = model.config;
  const Weight own_table = renamed(config.lookup.table, "embed_tokens.weight");
  const bool has_table = tensors.has("embed_tokens.weight") || config.hidden != target.hidden;
  config.lookup.table = has_table ? own_table : target.lookup.table;

  const int all = config.vocabulary;
  const int rows = keys_with("draft_vocab_size").count("draft_vocab_size", all, all);
  if (rows < all) map_tokens(rows);
  const bool has_head = tensors.has("lm_head.weight") || rows < all || config.hidden != target.hidden;
  config.head.weight = has_head ? std::make_shared<Source>(Source{{{"lm_head.weight", {rows, config.hidden}}},
                                                                  {padded_rows(rows), config.hidden}})
                                : head_like(target, tensors);
  config.vocabulary = config.head.weight->rows();
}

void DrafterBlueprint::map_tokens(int rows) {
  const std::vector<double> offsets = tensors.numbers("d2t", rows);
  drafter.rows.assign(target.vocabulary, -1);
  for (int row = 0; row < rows; ++row) {
    const double token = row + offsets[row];
    if (!(token >= 0 && token < target.vocabulary))
      fail("d2t: row {} leads to {}, which is none of the model's tokens", row, token);
    drafter.rows[static_cast<int>(token)] = row;
  }
}

Gather DrafterBlueprint::read_taps(const std::vector<double>& usual) {
  // The first two name the layer that a state enters, unless they are in the kind's section.
  constexpr std::array<std::string_view, 3> spellings{"eagle_aux_hidden_state_layer_ids",
                                                      "aux_hidden_state_layer_ids", "target_layer_ids"};
  std::vector<double> layers = usual;
  for (const std::string_view key : spellings) {
    Keys& keys = keys_with(key);
    const auto given = keys.maybe<std::vector<double>>(key);
    if (!given) continue;
    const int before = &keys == &own_ || key == "target_layer_ids" ? 0 : 1;
    ops::require_range(fmt::format("the count of {}", key), std::ssize(*given), 1,
                       device::most_gathered_parts);
    layers.clear();
    for (const double id : *given) {
      if (id != std::trunc(id) || id < before - 1 || id - before >= static_cast<double>(target.layers.size()))
        fail("it was made for another model: its {} has {}, and the model has {} layers", key, id,
             target.layers.size());
      layers.push_back(id - before);
    }
  }
  if (layers.empty()) fail("target_layer_ids is missing");
  Gather states;
  for (const double each : layers) {
    const int layer = std::max(static_cast<int>(each), -1);
    if (std::ranges::count(drafter.taps, layer) == 0) drafter.taps.push_back(layer);
    const auto tap = static_cast<int>(std::ranges::find(drafter.taps, layer) - drafter.taps.begin());
    states.parts.push_back({.from = Gather::From::tap, .width = target.hidden, .tap = tap});
  }
  return states;
}

Projection DrafterBlueprint::join(const Gather& states) {
  return LayerBlueprint{model, model.config.layers[0], ""}.projection(
      states.outputs(), std::array{LayerBlueprint::Module{"fc", model.config.hidden}});
}

void DrafterBlueprint::finish() {
  // These concern only training.
  top().pass_over_words(
      "num_anchors ttt_length step_loss_decay trim_loss_positions draft_num_hidden_layers "
      "target_model_name_or_path "
      "embed_requires_grad max_anchors");
  if (is_speculators) {
    outer_.pass_over_words(
        "speculators_model_type speculators_version speculators_config transformer_layer_config "
        "architectures "
        "auto_map transformers_version dtype torch_dtype tie_word_embeddings quantization_config "
        "has_no_defaults_at_init");
    outer_.finish(model.config.unused);
  }
  own_.finish(model.config.unused, section_ + ".");
  model.finish();
  drafter.draft = model.config;
  drafter.draft.max_positions = target.max_positions;  // its own is the length that it was trained on
  drafter.draft.pack(tensors.packing_of);
}

Value append(Layer& layer, decltype(Step::op) op, Value input) {
  const auto output = static_cast<Value>(layer.size() + 1);
  return layer.emplace_back(Step{std::move(op), input, output}).output;
}

Weight head_like(const ModelConfig& target, const DrafterTensors& tensors) {
  Source own = *target.head.weight;
  own.origin = target.head.weight;
  const std::optional<Packing> rounded = tensors.packing_of({"", own.shape});
  const bool is_smaller = rounded && own.is_packed_on_gpu() && own.packing->order.empty() &&
                          rounded->format.bits < own.packing->format.bits;
  if (!own.packing || is_smaller) own.packing = rounded;
  return std::make_shared<Source>(std::move(own));
}

void make_chain(DrafterConfig& drafter, Layer states, const Norm& own, const DrafterTensors& tensors) {
  ModelConfig& draft = drafter.draft;
  draft.kept_width = draft.hidden;
  draft.lookup = {};
  append(states, Keep{}, states.back().output);
  drafter.context = {.hidden = draft.hidden,
                     .max_positions = draft.max_positions,
                     .near_positions = draft.near_positions,
                     .layers = {states},
                     .kept_width = draft.hidden};
  drafter.context.pack(tensors.packing_of);

  // Row p of the papers is cached at p + 1, with its token. So a page depends on no token after it, and the
  // first row is none of theirs.
  for (Layer& layer : draft.layers) {
    Layer& copy = drafter.context.layers.emplace_back();
    for (Step& step : layer) {
      copy.push_back(step);
      if (attention_of(step) == nullptr) continue;
      attention_of(step)->first_key = 1;
      attention_of(copy.back())->sight = Sight::none;
      break;
    }
  }
  draft.layers.push_back({{Keep{own}, Value::hidden, Value{1}}});
}

}  // namespace kjit::models
