#include "models/config.hpp"

#include <algorithm>

#include <kjit/ops/rope_scaling.hpp>

#include "core/json_file.hpp"
#include "ops/rotary.hpp"
#include "ops/spec_checks.hpp"
#include "ops/spec_json.hpp"

namespace kjit::models {
namespace {

constexpr int max_width = 1 << 20;
constexpr int max_layers = 1024;

/// Looks a key up in several objects, and takes the first that has it.
class Keys {
 public:
  explicit Keys(std::initializer_list<const Json*> objects) {
    std::ranges::copy_if(objects, std::back_inserter(objects_),
                         [](const Json* object) { return object != nullptr; });
  }

  const Json* find(std::string_view key) const {
    for (const Json* object : objects_) {
      if (const Json* found = object->find(key); found != nullptr && !found->is_null()) return found;
    }
    return nullptr;
  }

  template <class T>
  T get(std::string_view key, std::optional<T> value = {}) const {
    if (const Json* found = find(key)) blaming(key, [&] { ops::read_field(*found, value); });
    if (!value) fail("{} is missing", key);
    return *value;
  }

  int count(std::string_view key, int most, std::optional<int> usual = {}) const {
    const int value = get(key, usual);
    ops::require_range(key, value, 1, most);
    return value;
  }

  std::string word(std::string_view key, std::string_view usual) const {
    const Json* found = find(key);
    return found == nullptr ? std::string{usual}
                            : blaming(key, [&] { return lowercase(trim(found->string())); });
  }

 private:
  std::vector<const Json*> objects_;
};

void read_rotation(const Keys& keys, const Json& text, double usual_share, AttentionShape& shape) {
  const Keys rope{keys.find("rope_scaling"), keys.find("rope_parameters"), &text};
  const auto theta = rope.get<double>("rope_theta", 10000);
  const auto share = rope.get<double>("partial_rotary_factor", usual_share);
  ops::require_positive("rope_theta", theta);
  const int dim = share > 0 && share <= 1 ? static_cast<int>(shape.head_dim * share) : 0;
  if (dim == 0 || dim % 2 != 0)
    fail("partial_rotary_factor: {} of a head_dim of {} is no whole number of pairs", share, shape.head_dim);

  const std::string type = rope.word("rope_type", rope.word("type", "default"));
  const auto original = [&] { return rope.count("original_max_position_embeddings", INT32_MAX); };
  shape.rotary_scale = 1;
  if (type == "default") {
    shape.frequencies = ops::geometric_frequencies(dim / 2, dim, theta);
  } else if (type == "llama3") {
    shape.frequencies = llama3_frequencies(dim, theta,
                                           {rope.get<double>("factor"), rope.get<double>("low_freq_factor"),
                                            rope.get<double>("high_freq_factor"), original()});
  } else if (type == "yarn" && rope.find("mscale") == nullptr) {
    const YarnScaling yarn{rope.get<double>("factor"), original(), rope.get<double>("beta_fast", 32),
                           rope.get<double>("beta_slow", 1), rope.get<bool>("truncate", true)};
    shape.frequencies = yarn_frequencies(dim, theta, yarn);
    shape.rotary_scale = rope.get<double>("attention_factor", yarn_scale(yarn));
  } else {
    fail("the rope_type {} is not supported; default, llama3 and yarn without mscale are", quote(type));
  }
}

AttentionShape read_attention(const Keys& keys, std::string_view family, int hidden) {
  AttentionShape shape{.query_heads = keys.count("num_attention_heads", 1024)};
  shape.kv_heads = keys.count("num_key_value_heads", 1024, shape.query_heads);
  ops::require_groups("num_attention_heads", shape.query_heads, "num_key_value_heads", shape.kv_heads);
  shape.head_dim = keys.count("head_dim", 1024, hidden / shape.query_heads);
  shape.gated = family == "qwen3_5";
  shape.head_norms = family.starts_with("qwen3");
  shape.output_bias = family != "qwen2" && keys.get<bool>("attention_bias", false);
  shape.input_bias = family == "qwen2" || shape.output_bias;
  return shape;
}

DeltaShape read_delta(const Keys& keys) {
  const DeltaShape shape{keys.count("linear_num_key_heads", 1024), keys.count("linear_num_value_heads", 1024),
                         keys.count("linear_key_head_dim", 1024), keys.count("linear_value_head_dim", 1024),
                         keys.count("linear_conv_kernel_dim", 1024)};
  ops::require_groups("linear_num_value_heads", shape.value_heads, "linear_num_key_heads", shape.key_heads);
  return shape;
}

std::vector<Mixer> read_layers(const Keys& keys, bool hybrid) {
  const int count = keys.count("num_hidden_layers", max_layers);
  std::vector<Mixer> layers;
  if (const Json* types = keys.find("layer_types")) {
    for (const Json& type : types->array()) {
      const std::string name = lowercase(type.string());
      if (name != "full_attention" && (name != "linear_attention" || !hybrid))
        fail("layer_types: {} is not supported for this model_type", quote(name));
      layers.push_back(name == "full_attention" ? Mixer::attention : Mixer::delta);
    }
    if (std::ssize(layers) != count) fail("layer_types: expected {} of them, got {}", count, layers.size());
    return layers;
  }
  if (keys.get<bool>("use_sliding_window", false)) fail("use_sliding_window is not supported");
  const int interval = hybrid ? keys.count("full_attention_interval", max_layers, 4) : 1;
  for (int i = 1; i <= count; ++i) layers.push_back(i % interval == 0 ? Mixer::attention : Mixer::delta);
  return layers;
}

void add_end_tokens(const Keys& keys, std::vector<int>& tokens) {
  const Json* given = keys.find("eos_token_id");
  if (given == nullptr) return;
  for (const Json& id : given->is_array() ? given->array() : Json::Array{*given})
    blaming("eos_token_id", [&] { ops::read_field(id, tokens.emplace_back()); });
}

/// The token that ends a turn of chat may be named in the tokenizer's settings alone.
void add_chat_end_token(const Json& settings, std::vector<int>& tokens) {
  const Json* end = settings.find("eos_token");
  const Json* added = settings.find("added_tokens_decoder");
  if (end == nullptr || added == nullptr) return;
  for (const auto& [id, token] : added->object()) {
    if (token.at("content") == *end) tokens.push_back(static_cast<int>(parse_count(id)));
  }
}

ModelConfig parse(const Json& top) {
  const Json* nested = Keys{&top}.find("text_config");
  const Json& text = nested != nullptr ? *nested : top;
  const Keys keys{&text, &top};
  std::string family = Keys{&top}.word("model_type", "");
  if (family == "qwen3_5_text") family = "qwen3_5";
  const bool hybrid = family == "qwen3_5";
  if (!hybrid && family != "qwen3" && family != "qwen2" && family != "llama")
    fail("the model_type {} is not supported; qwen3_5, qwen3, qwen2 and llama are", quote(family));
  if (const std::string activation = keys.word("hidden_act", "silu"); activation != "silu")
    fail("the hidden_act {} is not supported; silu is", quote(activation));
  if (keys.find("quantization_config") != nullptr) fail("a quantization_config is not supported");

  ModelConfig config{.vocabulary = keys.count("vocab_size", max_width),
                     .hidden = keys.count("hidden_size", max_width),
                     .intermediate = keys.count("intermediate_size", max_width),
                     .max_positions = keys.count("max_position_embeddings", 1 << 30),
                     .epsilon = keys.get<double>("rms_norm_eps", 1e-6),
                     .norm = hybrid ? NormWeight::one_plus : NormWeight::plain,
                     .tied = Keys{&top, &text}.get<bool>("tie_word_embeddings", false),
                     .mlp_bias = family == "llama" && keys.get<bool>("mlp_bias", false),
                     .layers = read_layers(keys, hybrid)};
  ops::require_not_negative("rms_norm_eps", config.epsilon);
  config.attention = read_attention(keys, family, config.hidden);
  read_rotation(keys, text, hybrid ? 0.25 : 1, config.attention);
  if (config.has(Mixer::delta)) config.delta = read_delta(keys);
  add_end_tokens(keys, config.end_tokens);
  return config;
}

}  // namespace

ModelConfig ModelConfig::load(const fs::path& folder) {
  ModelConfig config = with_json_file(folder / "config.json", parse);
  const auto if_present = [&](const char* name, const auto& use) {
    std::error_code ignored;
    if (fs::exists(folder / name, ignored)) with_json_file(folder / name, use);
  };
  std::vector<int>& ends = config.end_tokens;
  if_present("generation_config.json", [&](const Json& json) { add_end_tokens(Keys{&json}, ends); });
  if_present("tokenizer_config.json", [&](const Json& json) { add_chat_end_token(json, ends); });
  std::ranges::sort(ends);
  ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
  return config;
}

bool ModelConfig::has(Mixer mixer) const { return std::ranges::find(layers, mixer) != layers.end(); }

void ModelConfig::require_tokens(std::span<const int> tokens) const {
  if (tokens.empty()) fail("the prompt is empty");
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocabulary)
      fail("the token id {}, at index {}, is out of range: the vocabulary has 0 to {}", tokens[i], i,
           vocabulary - 1);
  }
}

}  // namespace kjit::models
