// The config.json of some models.
#pragma once

#include "model/config.hpp"
#include "model/formats/recipe.hpp"

namespace kjit::test {

inline constexpr std::string_view qwen3_5_0_8b_config = R"({
  "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584,
  "max_position_embeddings": 262144, "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
  "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128,
  "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4
})";

inline constexpr std::string_view qwen3_5_4b_config = R"({
  "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 2560, "intermediate_size": 9216,
  "max_position_embeddings": 262144, "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
  "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
  "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4
})";

inline constexpr std::string_view qwen3_5_27b_config = R"({
  "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408,
  "max_position_embeddings": 262144, "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4,
  "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128,
  "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4
})";

inline constexpr std::string_view llama_1b_config = R"({
  "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
  "max_position_embeddings": 131072, "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8
})";

inline constexpr std::string_view qwen3_8b_config = R"({
  "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128,
  "max_position_embeddings": 40960, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8
})";

inline constexpr std::string_view gemma3_27b_config = R"({
  "model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "head_dim": 128,
  "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16, "sliding_window": 1024
})";

inline constexpr std::string_view qwen3_30b_config = R"({
  "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128,
  "max_position_embeddings": 40960, "num_hidden_layers": 48, "num_attention_heads": 32, "norm_topk_prob": true
})";

/// The three families of experts that the megakernel serves. A token takes all experts, in an order of its
/// own, so that no near tie can change its result.
std::vector<std::string> expert_configs();

/// Two of Gemma 4, two of Nemotron-H, gpt-oss and MiniMax-M2, with sizes that are multiples of 32. A token
/// takes all experts.
std::vector<std::string> branching_configs();

/// One layer that chooses 8 of 64 experts, so that a near tie changes one token's result at most.
std::string routed_config();

/// DeepSeek V2 and V3, which choose all of their experts.
std::vector<std::string> latent_configs();

/// Most families, with 301 tokens and with sizes that are awkward in different ways. The first has both
/// mixers.
std::vector<std::string> small_configs();

/// All eight families, with sizes that are multiples of 32.
std::vector<std::string> quantizable_configs();

/// Qwen3.5 with one layer of each kind, whose sizes are often at the limits of the ops.
std::string random_config(unsigned seed);

models::ModelConfig parse_config(std::string_view text);

/// As `kjit quantize` would leave it.
models::ModelConfig packed_config(std::string_view text, const models::Recipe& recipe);

}  // namespace kjit::test
