#include "model/drafters/drafter_blueprint.hpp"

namespace kjit::models {
namespace {

/// In lower case, or empty for a model's config.
std::string kind_of_drafter(const Json& json) {
  Keys keys{json};
  if (keys.find("speculators_model_type") != nullptr) return keys.word("speculators_model_type", "");
  const Json* names = keys.find("architectures");
  if (names == nullptr || !names->is_array() || names->array().empty() || !names->array()[0].is_string())
    return "";
  std::string name = lowercase(names->array()[0].string());
  for (const char* kind : {"eagle3", "dflash2", "dflash", "dspark"}) {
    if (name.find(kind) != std::string::npos) return kind;
  }
  return name.find("eagle") != std::string::npos ? name : "";
}

}  // namespace

std::vector<const ModelConfig*> DrafterConfig::stages() const {
  std::vector all{&draft, &context};
  if (markov) all.push_back(&*markov);
  if (confidence) all.push_back(&*confidence);
  return all;
}

std::vector<Weight> DrafterConfig::weights() const {
  std::vector<Weight> all;
  for (const ModelConfig* stage : stages()) {
    for (const Weight& weight : stage->weights()) {
      if (std::ranges::count(all, weight) == 0) all.push_back(weight);
    }
  }
  return all;
}

bool is_drafter(const Json& json) { return !kind_of_drafter(json).empty(); }

DrafterConfig describe_drafter(const Json& json, const ModelConfig& target, const DrafterTensors& tensors) {
  const std::string kind = kind_of_drafter(json);
  if (kind == "eagle3") return describe_eagle3(json, target, tensors);
  if (kind == "dflash" || kind == "dspark") return describe_dflash(json, target, tensors);
  fail("a drafter of the kind {} is not supported; eagle3, dflash and dspark are", quote(kind));
}

Json usual_drafter(std::string_view kind, const ModelConfig& target) {
  const bool is_eagle = kind == "eagle3";
  if (!is_eagle && kind != "dflash") fail("expected mtp, eagle3 or dflash, got {}", quote(kind));
  const int heads = std::max(target.hidden / 128, 1);
  Json::Object config{{"architectures", Json::Array{Json{kind}}},
                      {"model_type", is_eagle ? "llama" : "qwen3"},
                      {"num_hidden_layers", is_eagle ? 1 : 5},
                      {"hidden_size", target.hidden},
                      {"intermediate_size", 3 * target.hidden},
                      {"num_attention_heads", heads},
                      {"num_key_value_heads", heads % 4 == 0 ? heads / 4 : heads},
                      {"head_dim", 128},
                      {"vocab_size", target.vocabulary},
                      {"max_position_embeddings", target.max_positions}};
  if (is_eagle) config.emplace_back("draft_vocab_size", std::min(target.vocabulary, 32000));
  if (!is_eagle) config.emplace_back("mask_token_id", 0);
  return config;
}

}  // namespace kjit::models
