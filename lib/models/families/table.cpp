#include "models/families/table.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace kjit::models {
namespace {

struct Family {
  enum Kind { text, multimodal };

  std::string_view name;
  void (*describe)(Blueprint&);
  Kind kind;
};

#define KJIT_FAMILY_ROW(name, kind) Family{#name, families::name, Family::kind},
constexpr std::array table{KJIT_FAMILIES(KJIT_FAMILY_ROW)};

const Family& family_of(const std::string& type) {
  std::vector<std::string_view> names;
  for (const Family& family : table) {
    if (type == family.name ||
        (family.kind == Family::multimodal && type == fmt::format("{}_text", family.name)))
      return family;
    names.push_back(family.name);
  }
  fail("the model_type {} is not supported; these are: {}", quote(type), join(names));
}

void refuse_unserved(Keys& keys) {
  for (const char* key :
       {"per_layer_config", "transformers_weights", "configuration_files", "attention_chunk_size"})
    keys.refuse(key);
  if (!keys.get<bool>("is_causal", true)) fail("is_causal: false is not supported");
}

/// But for what concerns training, images, storage or other programs.
void note_unused(Keys& keys, ModelConfig& config) {
  static constexpr std::string_view harmless =
      "architectures model_type transformers_version transformers.js_config _name_or_path dtype torch_dtype "
      "mamba_ssm_dtype use_cache cache_implementation pretraining_tp is_llama_config initializer_range "
      "attention_dropout resid_pdrop embd_pdrop bos_token_id eos_token_id pad_token_id vision_config "
      "image_token_id video_token_id vision_start_token_id vision_end_token_id image_token_index "
      "boi_token_index eoi_token_index mm_tokens_per_image mtp_num_hidden_layers "
      "mtp_use_dedicated_embeddings max_window_layers quantization_config";
  for (const std::string_view key : split(harmless, ' ')) keys.pass_over({key});
  keys.pass_over_at({{"rope_interleaved", false},
                     {"use_mrope", false},
                     {"use_sliding_window", false},
                     {"attention_bias", false},
                     {"mlp_bias", false},
                     {"lm_head_bias", false},
                     {"mlp_only_layers", Json::Array{}}});
  for (const std::string& key : keys.unread()) config.unused.push_back(quote(key));
}

ModelConfig describe(const Family& family, const Json& json, bool nested) {
  Blueprint model{json, nested};
  refuse_unserved(model.keys);
  family.describe(model);
  note_unused(model.keys, model.config);
  return std::move(model.config);
}

}  // namespace

ModelConfig describe_model(const Json& json) {
  Keys top{json};
  const Family& family = family_of(top.word("model_type", ""));
  const Json* nested = family.kind == Family::multimodal ? top.find("text_config") : nullptr;
  if (nested == nullptr) return describe(family, json, false);

  refuse_unserved(top);
  ModelConfig config = describe(family, *nested, true);
  if (top.get<bool>("tie_word_embeddings", false)) config.tie(true);
  top.pass_over_at(nested->object());
  note_unused(top, config);
  return config;
}

}  // namespace kjit::models
