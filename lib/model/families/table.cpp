#include "model/families/table.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "model/drafters/drafter_config.hpp"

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
  for (const char* key : {"transformers_weights", "configuration_files", "attention_chunk_size"})
    keys.refuse(key);
  if (!keys.get<bool>("is_causal", true)) fail("is_causal: false is not supported");
}

/// These change no logit of a text.
constexpr std::array<std::string_view, 5> harmless{
    // Storage, and other programs.
    "architectures model_type auto_map transformers_version transformers.js_config _name_or_path "
    "_commit_hash name_or_path dtype torch_dtype mamba_ssm_dtype quantization_config compression_config "
    "tokenizer_class torchscript use_bfloat16 is_llama_config unsloth_version unsloth_fixed "
    "language_model_only",
    // How it is run.
    "use_cache cache_implementation attn_implementation _attn_implementation _attn_implementation_autoset "
    "_flash_attn_2_enabled use_flash_attn pretraining_tp chunk_size_feed_forward return_dict "
    "output_attentions output_hidden_states max_window_layers original_max_position_embeddings "
    "max_sequence_length max_seq_len seq_length model_max_length tokenizer_model_max_length "
    "tokenizer_padding_side",
    // Training.
    "initializer_range attention_dropout hidden_dropout resid_pdrop embd_pdrop gradient_checkpointing "
    "finetuning_task problem_type id2label label2id task_specific_params tf_legacy_loss ignore_index "
    "is_decoder",
    // Images, and multi-token prediction.
    "vision_config image_token_index boi_token_index eoi_token_index mm_tokens_per_image "
    "projector_hidden_act "
    "vision_feature_layer multimodal_projector_bias spatial_merge_size audio_config eoa_token_index "
    "vision_soft_tokens_per_image "
    "mtp_num_hidden_layers mtp_use_dedicated_embeddings",
    // Drawing, which older releases of transformers kept here.
    "do_sample temperature top_k top_p typical_p repetition_penalty length_penalty diversity_penalty "
    "max_length max_new_tokens min_length num_beams num_beam_groups num_return_sequences early_stopping "
    "no_repeat_ngram_size encoder_no_repeat_ngram_size remove_invalid_values return_dict_in_generate "
    "output_scores"};

void finish_keys(Keys& keys, ModelConfig& config) {
  for (const std::string_view words : harmless) keys.pass_over_words(words);
  for (const std::string& key : keys.unread()) {
    if (key.ends_with("_token_id")) keys.pass_over({key});
  }
  for (const std::string_view key :
       split("rope_interleaved use_mrope use_sliding_window attention_bias qkv_bias mlp_bias "
             "lm_head_bias add_cross_attention is_encoder_decoder tie_encoder_decoder",
             ' '))
    keys.pass_over_at({{std::string{key}, false}});
  keys.pass_over_at({{"mlp_only_layers", Json::Array{}}, {"pruned_heads", Json::Object{}}});
  keys.finish(config.unused);
}

ModelConfig describe(const Family& family, const Json& json, bool nested) {
  Blueprint model{json, nested};
  refuse_unserved(model.keys);
  family.describe(model);
  if (!model.reads_layer_configs) model.keys.refuse("per_layer_config");
  model.finish();
  return std::move(model.config);
}

}  // namespace

void Blueprint::finish() { finish_keys(keys, config); }

ModelConfig describe_model(const Json& json) {
  if (is_drafter(json))
    fail("it is a drafter's: give its folder as the draft model of the one that it was made for");
  Keys top{json};
  const Family& family = family_of(top.word("model_type", ""));
  const Json* nested = family.kind == Family::multimodal ? top.find("text_config") : nullptr;
  if (nested == nullptr) return describe(family, json, false);

  refuse_unserved(top);
  top.refuse("per_layer_config");
  ModelConfig config = describe(family, *nested, true);
  if (top.get<bool>("tie_word_embeddings", false)) config.tie(true);
  top.pass_over_at(nested->object());
  finish_keys(top, config);
  return config;
}

}  // namespace kjit::models
