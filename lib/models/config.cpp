#include "models/config.hpp"

#include <algorithm>

#include "core/json_file.hpp"
#include "models/generation.hpp"
#include "models/rotation.hpp"

namespace kjit::models {
namespace {

constexpr int max_width = 1 << 20;
constexpr int max_layers = 1024;

AttentionShape read_attention(Keys& keys, std::string_view family, int hidden) {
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

DeltaShape read_delta(Keys& keys) {
  const DeltaShape shape{keys.count("linear_num_key_heads", 1024), keys.count("linear_num_value_heads", 1024),
                         keys.count("linear_key_head_dim", 1024), keys.count("linear_value_head_dim", 1024),
                         keys.count("linear_conv_kernel_dim", 1024)};
  ops::require_groups("linear_num_value_heads", shape.value_heads, "linear_num_key_heads", shape.key_heads);
  return shape;
}

std::vector<Mixer> read_layers(Keys& keys, bool hybrid) {
  const int count = keys.count("num_hidden_layers", max_layers);
  const int interval = hybrid ? keys.count("full_attention_interval", max_layers, 4) : 1;
  std::vector<Mixer> layers;
  if (const Json* types = keys.find("layer_types")) {
    for (const Json& type : blaming("layer_types", [&] { return types->array(); })) {
      const std::string name = lowercase(type.string());
      if (name != "full_attention" && (name != "linear_attention" || !hybrid))
        fail("layer_types: {} is not supported for this model_type", quote(name));
      layers.push_back(name == "full_attention" ? Mixer::attention : Mixer::delta);
    }
    if (std::ssize(layers) != count) fail("layer_types: expected {} of them, got {}", count, layers.size());
    return layers;
  }
  for (int i = 1; i <= count; ++i) layers.push_back(i % interval == 0 ? Mixer::attention : Mixer::delta);
  return layers;
}

/// Without layer_types, transformers' cache slides by these in any family.
void refuse_windows(Keys& keys, bool needs_switch, const ModelConfig& config) {
  const bool switched_on = keys.get<bool>("use_sliding_window", false);
  keys.pass_over({"max_window_layers"});
  const bool typed = keys.find("layer_types") != nullptr;
  if (switched_on && !typed) fail("use_sliding_window is not supported");
  if (keys.get<int>("sliding_window", INT32_MAX) < config.max_positions && !typed && !needs_switch)
    fail("a sliding_window is not supported");
  keys.refuse("attention_chunk_size");
}

void refuse_unserved(Keys& keys) {
  for (const char* key :
       {"quantization_config", "per_layer_config", "transformers_weights", "configuration_files"})
    keys.refuse(key);
  if (!keys.get<bool>("is_causal", true)) fail("is_causal: false is not supported");
  if (const std::string activation = keys.word("hidden_act", "silu");
      activation != "silu" && activation != "swish")
    fail("the hidden_act {} is not supported; silu is", quote(activation));
}

/// What concerns training, images, storage or other programs.
void note_unused(Keys& keys, ModelConfig& config) {
  keys.pass_over({"architectures",
                  "model_type",
                  "transformers_version",
                  "transformers.js_config",
                  "_name_or_path",
                  "dtype",
                  "torch_dtype",
                  "mamba_ssm_dtype",
                  "use_cache",
                  "pretraining_tp",
                  "is_llama_config",
                  "initializer_range",
                  "attention_dropout",
                  "bos_token_id",
                  "eos_token_id",
                  "pad_token_id",
                  "vision_config",
                  "image_token_id",
                  "video_token_id",
                  "vision_start_token_id",
                  "vision_end_token_id",
                  "mtp_num_hidden_layers",
                  "mtp_use_dedicated_embeddings"});
  keys.pass_over_at({{"rope_interleaved", false},
                     {"use_mrope", false},
                     {"mlp_bias", false},
                     {"attn_output_gate", config.attention.gated},
                     {"mlp_only_layers", Json::Array{}}});
  for (const std::string& key : keys.unread()) config.unused.push_back(quote(key));
}

ModelConfig parse_text_model(Keys& keys, std::string_view family) {
  const bool hybrid = family == "qwen3_5";
  refuse_unserved(keys);
  ModelConfig config{.vocabulary = keys.count("vocab_size", max_width),
                     .hidden = keys.count("hidden_size", max_width),
                     .intermediate = keys.count("intermediate_size", max_width),
                     .max_positions = keys.count("max_position_embeddings", max_model_positions),
                     .epsilon = keys.get<double>("rms_norm_eps", 1e-6),
                     .norm = hybrid ? NormWeight::one_plus : NormWeight::plain,
                     .tied = keys.get<bool>("tie_word_embeddings", false),
                     .mlp_bias = family == "llama" && keys.get<bool>("mlp_bias", false),
                     .layers = read_layers(keys, hybrid)};
  ops::require_not_negative("rms_norm_eps", config.epsilon);
  config.attention = read_attention(keys, family, config.hidden);
  read_rotation(keys, hybrid ? 0.25 : 1, config);
  refuse_windows(keys, family != "llama", config);
  if (config.has(Mixer::delta)) config.delta = read_delta(keys);
  note_unused(keys, config);
  return config;
}

ModelConfig parse(const Json& json) {
  Keys top{json};
  std::string family = top.word("model_type", "");
  if (family == "qwen3_5_text") family = "qwen3_5";
  if (family != "qwen3_5" && family != "qwen3" && family != "qwen2" && family != "llama")
    fail("the model_type {} is not supported; qwen3_5, qwen3, qwen2 and llama are", quote(family));
  const Json* nested = family == "qwen3_5" ? top.find("text_config") : nullptr;
  if (nested == nullptr) return parse_text_model(top, family);

  refuse_unserved(top);
  Keys text{*nested};
  ModelConfig config = parse_text_model(text, family);
  config.tied |= top.get<bool>("tie_word_embeddings", false);
  top.pass_over_at(nested->object());
  note_unused(top, config);
  return config;
}

}  // namespace

ModelConfig ModelConfig::load(const fs::path& folder) {
  ModelConfig config = with_json_file(folder / "config.json", parse);
  config.end_tokens = read_end_tokens(folder);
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
