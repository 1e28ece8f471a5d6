#pragma once

#include "model/families/blueprint.hpp"

/// A line for each `model_type`. A multimodal one may keep its text model's keys in `text_config`, and then
/// has a second name that ends in `_text`.
// clang-format off
#define KJIT_FAMILIES(FAMILY)        \
  FAMILY(deepseek_v2, text)          \
  FAMILY(deepseek_v3, text)          \
  FAMILY(gemma2, text)               \
  FAMILY(gemma3, multimodal)         \
  FAMILY(gemma4, multimodal)         \
  FAMILY(gemma4_unified, multimodal) \
  FAMILY(glm4_moe_lite, text)        \
  FAMILY(gpt_oss, text)              \
  FAMILY(granite, text)              \
  FAMILY(kimi_k2, text)              \
  FAMILY(llama, text)                \
  FAMILY(minimax_m2, text)           \
  FAMILY(ministral, text)            \
  FAMILY(ministral3, text)           \
  FAMILY(mistral, text)              \
  FAMILY(mistral3, multimodal)       \
  FAMILY(mixtral, text)              \
  FAMILY(nemotron_h, text)           \
  FAMILY(phi3, text)                 \
  FAMILY(qwen2, text)                \
  FAMILY(qwen2_5_vl, multimodal)     \
  FAMILY(qwen3, text)                \
  FAMILY(qwen3_5, multimodal)        \
  FAMILY(qwen3_5_moe, multimodal)    \
  FAMILY(qwen3_moe, text)            \
  FAMILY(qwen3_next, text)           \
  FAMILY(qwen3_vl, multimodal)       \
  FAMILY(qwen3_vl_moe, multimodal)   \
  FAMILY(smollm3, text)
// clang-format on

namespace kjit::models {

namespace families {
#define KJIT_DECLARE_FAMILY(name, kind) void name(Blueprint& model);
KJIT_FAMILIES(KJIT_DECLARE_FAMILY)
#undef KJIT_DECLARE_FAMILY
}  // namespace families

/// From a config.json.
ModelConfig describe_model(const Json& json);

}  // namespace kjit::models
