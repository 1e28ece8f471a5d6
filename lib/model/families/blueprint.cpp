#include "model/families/blueprint.hpp"

#include <cmath>

#include "core/text.hpp"

namespace kjit::models {
namespace {

using Wire = LayerBlueprint::Wire;

constexpr int max_layers = 1024;

Weight weight_of(Source source) { return std::make_shared<Source>(std::move(source)); }

}  // namespace

Weight LayerBlueprint::tensor(std::string_view name, const Dims& shape, DType dtype) const {
  return weight_of({{{name_of(name), shape}}, shape, dtype});
}

Wire LayerBlueprint::append(Step step, int width) {
  step.output = static_cast<Value>(steps_.size() + 1);
  return {steps_.emplace_back(std::move(step)).output, width};
}

Wire LayerBlueprint::norm(Wire x, std::string_view name) {
  return append({model_.norm(name_of(name), model_.config.hidden), x.value}, model_.config.hidden);
}

void LayerBlueprint::read_recurrence(Recurrence& step, std::string_view module, int channels, int heads,
                                     int norm_width) const {
  const auto own = [&](std::string_view name) { return fmt::format("{}.{}", module, name); };
  step.taps = weight_of({.parts = {{name_of(own("conv1d.weight")), {channels, 1, step.conv_width}}},
                         .shape = {step.conv_width, channels},
                         .transposed = true});
  step.a_log = tensor(own("A_log"), {heads}, DType::f32);
  step.dt_bias = tensor(own("dt_bias"), {heads}, DType::f32);
  step.output_norm = {tensor(own("norm.weight"), {norm_width}, DType::f32), NormWeight::plain,
                      model_.config.head.norm.epsilon};
}

Projection LayerBlueprint::projection(int inputs, std::span<const Module> modules, bool bias,
                                      const Gate& gate) const {
  Source weights;
  Source biases;
  int rows = 0;
  for (const Module& module : modules) {
    weights.parts.push_back({name_of(module.name) + ".weight", {module.rows, inputs}, module.delicate});
    if (!module.fused.empty()) {
      weights.parts.back().fused =
          std::make_shared<Source::Part>(Source::Part{module.fused + ".weight", {module.fused_rows, inputs}});
      weights.parts.back().rows = module.place;
    }
    biases.parts.push_back({name_of(module.name) + ".bias", {module.rows}});
    rows += module.rows;
  }
  weights.shape = {padded_rows(rows), inputs};
  biases.shape = {padded_rows(rows)};
  const int outputs = gate ? rows / 2 : rows;
  return {{weight_of(weights)}, bias ? weight_of(biases) : nullptr, inputs, outputs, gate};
}

Wire LayerBlueprint::project(Wire x, const std::vector<Module>& modules, bool bias, const Gate& gate) {
  Projection op = projection(x.width, modules, bias, gate);
  op.split = Split::by_outputs;
  return append({op, x.value}, op.outputs);
}

Wire LayerBlueprint::contract(Wire x, std::string_view name, bool bias) {
  Projection op = projection(x.width, std::array{Module{std::string{name}, model_.config.hidden}}, bias);
  op.split = Split::by_inputs;
  op.change = ValueChange::times(model_.residual_scale);
  return append({op, x.value}, op.outputs);
}

void LayerBlueprint::add(Wire x, std::string_view name, bool bias, std::string_view post_norm) {
  const Wire y = contract(x, name, bias);
  if (!post_norm.empty()) norm(y, post_norm);
  last().output = Value::hidden;
}

Wire LayerBlueprint::attend(Wire x, Attention attention, bool bias, bool head_norms) {
  const Wire heads = project(x,
                             {{"self_attn.q_proj", attention.query_rows()},
                              {"self_attn.k_proj", attention.key_rows()},
                              {"self_attn.v_proj", attention.key_rows()}},
                             bias);
  if (head_norms) {
    attention.query_norm = model_.norm(name_of("self_attn.q_norm"), attention.head_dim);
    attention.key_norm = tensor("self_attn.k_norm.weight", {attention.head_dim});
  }
  return mix(heads, attention);
}

void LayerBlueprint::attention(const Attention& attention, bool bias, bool head_norms) {
  add(attend(norm("input_layernorm"), attention, bias, head_norms), "self_attn.o_proj", bias);
}

Wire LayerBlueprint::expand(Wire x, bool bias) {
  return project(x, {{"mlp.gate_proj", model_.intermediate}, {"mlp.up_proj", model_.intermediate}}, bias,
                 model_.gate);
}

void LayerBlueprint::mlp(bool bias) {
  add(expand(norm("post_attention_layernorm"), bias), "mlp.down_proj", bias);
}

void Blueprint::begin(Json::Object defaults, NormWeight norms,
                      std::array<std::string_view, 2> table_and_norm) {
  keys.set_defaults(std::move(defaults));
  config.vocabulary = keys.count("vocab_size", max_width);
  config.hidden = keys.count("hidden_size", max_width);
  intermediate = keys.count("intermediate_size", max_width);
  config.max_positions = keys.count("max_position_embeddings", max_model_positions);
  config.layers.resize(keys.count("num_hidden_layers", max_layers));
  usual_norm_ = {nullptr, norms, keys.get<double>("rms_norm_eps", 1e-6)};
  ops::require_not_negative("rms_norm_eps", usual_norm_.epsilon);
  read_gate();

  config.lookup.table =
      weight_of({{{fmt::format("model.{}.weight", table_and_norm[0]), {config.vocabulary, config.hidden}}},
                 {padded_rows(config.vocabulary), config.hidden}});
  config.head.norm = norm(fmt::format("model.{}", table_and_norm[1]), config.hidden);
  config.tie(keys.get<bool>("tie_word_embeddings", false));
}

LayerBlueprint Blueprint::mtp(const std::string& prefix, const std::array<std::string_view, 5>& names) {
  const auto head = std::make_shared<MtpHead>(MtpHead{prefix});
  const LayerBlueprint own{*this, head->layer, prefix};
  head->embedding_norm = norm(own.name_of(names[0]), config.hidden);
  head->state_norm = norm(own.name_of(names[1]), config.hidden);
  head->join = own.projection(2 * config.hidden,
                              std::array{LayerBlueprint::Module{std::string{names[2]}, config.hidden}});
  head->output_norm = norm(own.name_of(names[4]), config.hidden);
  config.mtp = head;
  return {*this, head->layer, own.name_of(names[3])};
}

void Blueprint::read_gate() {
  const std::string_view key = keys.has_default("hidden_activation") ? "hidden_activation" : "hidden_act";
  const std::string name = keys.word(key, "silu");
  if (name == "silu" || name == "swish") gate = Gate::silu();
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") gate = Gate::gelu_tanh();
  if (!gate) fail("the {} {} is not supported; silu and gelu_pytorch_tanh are", key, quote(name));
}

ScoreChange Blueprint::read_cap(std::string_view key) {
  const auto cap = keys.maybe<double>(key);
  if (cap) ops::require_positive(key, *cap);
  return ScoreChange::soft_cap(cap.value_or(0));
}

Norm Blueprint::norm(const std::string& name, int width) const {
  return {weight_of({{{name + ".weight", {width}}}, {width}}), usual_norm_.kind, usual_norm_.epsilon};
}

Attention Blueprint::read_attention(bool rotated) {
  Attention attention{.query_heads = keys.count("num_attention_heads", 1024)};
  attention.kv_heads = keys.count("num_key_value_heads", 1024, attention.query_heads);
  ops::require_groups("num_attention_heads", attention.query_heads, "num_key_value_heads",
                      attention.kv_heads);
  attention.head_dim = keys.count("head_dim", 1024, config.hidden / attention.query_heads);
  attention.scale = 1 / std::sqrt(attention.head_dim);
  if (rotated) attention.rotation = read_rotation(*this, attention.head_dim);
  return attention;
}

std::vector<bool> Blueprint::read_layer_types(std::string_view other, const std::function<bool(int)>& usual) {
  return read_kinds("layer_types", {"full_attention", other}, usual);
}

std::vector<bool> Blueprint::read_kinds(std::string_view key, std::array<std::string_view, 2> kinds,
                                        const std::function<bool(int)>& usual) {
  std::vector<bool> found;
  const Json* types = keys.find(key);
  if (types == nullptr) {
    for (int i = 0; i < layers(); ++i) found.push_back(usual(i));
    return found;
  }
  blaming(key, [&] {
    for (const Json& type : types->array()) {
      const std::string name = lowercase(type.string());
      if (name != kinds[0] && name != kinds[1]) fail("{} is not supported for this model_type", quote(name));
      found.push_back(name != kinds[0]);
    }
    if (std::ssize(found) != layers()) fail("expected {} of them, got {}", layers(), found.size());
  });
  return found;
}

std::vector<int> Blueprint::read_windows(const std::function<bool(int)>& usually_slides) {
  const bool switched_off =
      keys.has_default("use_sliding_window") && !keys.get<bool>("use_sliding_window", false);
  keys.pass_over({"sliding_window"});
  const bool given = !switched_off && keys.find("sliding_window") != nullptr;
  std::vector<int> windows;
  for (const bool slides :
       read_layer_types("sliding_attention", [&](int i) { return given && usually_slides(i); })) {
    if (slides && !given)
      fail("layer_types has sliding_attention, but {}",
           switched_off ? "use_sliding_window is false" : "no sliding_window");
    const int window = slides ? keys.count("sliding_window", INT32_MAX) : 0;
    windows.push_back(window < config.max_positions ? window : 0);
  }
  return windows;
}

void Blueprint::refuse_windows() {
  const int window = keys.get<int>("sliding_window", INT32_MAX);
  if (keys.find("layer_types") == nullptr && window < config.max_positions)
    fail("a sliding_window is not supported for this model_type");
}

}  // namespace kjit::models
