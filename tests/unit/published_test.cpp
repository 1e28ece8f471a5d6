// Folders as they are published: what is followed, refused or named. python/tests/test_published.py holds the
// results to transformers'.

#include "model/checkpoint.hpp"
#include "model/formats/pattern.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

std::string llama_with(std::string_view keys) {
  return fmt::format(R"({{"model_type": "llama", "vocab_size": 301, "hidden_size": 32, "intermediate_size": 8,
      "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4096, {}}})",
                     keys);
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("keys that would change the result are refused by name") {
  for (const auto& [keys, cause] :
       {std::pair{R"("is_causal": false)", "is_causal"},
        {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
        {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
        {R"("sliding_window": 512)", "sliding_window"},
        {R"("attention_chunk_size": 512)", "attention_chunk_size"},
        {R"("per_layer_config": {"0": {"intermediate_size": 16}})", "per_layer_config"},
        {R"("transformers_weights": "other.safetensors")", "transformers_weights"},
        {R"("rope_parameters": {"full_attention": {"rope_theta": 1e6}})", "for each layer type"},
        {R"("rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4})",
         "put rope_theta in rope_scaling"}}) {
    const std::string config = llama_with(keys);
    CHECK_CONTAINS(message_of<InvalidArgument>([&] { parse_config(config); }), std::string{cause});
  }
}

TEST_CASE("YaRN lengthens the context by its factor") {
  const auto positions = [](std::string_view keys) {
    return parse_config(llama_with(fmt::format(R"("rope_scaling": {{"type": "yarn", {}}})", keys)))
        .max_positions;
  };
  CHECK(positions(R"("factor": 4)") == 16384);
  CHECK(positions(R"("factor": 4, "original_max_position_embeddings": 4096)") == 16384);
  CHECK(positions(R"("factor": 2, "original_max_position_embeddings": 1024)") == 4096);
}

TEST_CASE("keys and tensors that are not used are named, unless they are known to change nothing") {
  const TempDir folder;
  const auto warnings = [&](std::string_view keys, const std::string& tensor) {
    write_random_model(folder, llama_with(keys), [&](auto& tensors) {
      tensors.push_back({tensor, "F32", {8, 8}});
    });
    const CapturedLog log;
    Decoder::load_reference(folder.path());
    return log.text;
  };
  CHECK(warnings(R"("rope_interleaved": false, "rope_scaling": null, "use_cache": true)", "mtp.fc.weight") ==
        "");
  const std::string text =
      warnings(R"("trainer_version": "2", "rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.9})",
               "score.weight");
  for (const char* name : {"trainer_version", "rope_scaling.attn_factor", "score.weight"})
    CHECK_CONTAINS(text, name);

  folder.write("adapter_config.json", "{}");
  CHECK_ERROR(FileError, "adapter_model.safetensors", Decoder::load_reference(folder.path()));
}

TEST_CASE("a key that may change the result is refused") {
  for (const std::string_view key : {"rope_interleaved", "qkv_bias", "embedding_multiplier"})
    CHECK_ERROR(InvalidArgument, fmt::format("\"{}\" is not supported, and may change", key),
                parse_config(llama_with(fmt::format(R"("{}": true)", key))));
  CHECK_ERROR(InvalidArgument, "rope_scaling.llama_4_scaling_beta",
              parse_config(llama_with(
                  R"("rope_scaling": {"type": "yarn", "factor": 4, "llama_4_scaling_beta": 0.1})")));
  const auto gated_by = [](std::string_view type) {
    return parse_config(replaced(hybrid_config, "\"head_dim\"",
                                 fmt::format(R"("output_gate_type": "{}", "head_dim")", type)));
  };
  CHECK(gated_by("swish").unused.empty());
  CHECK_ERROR(InvalidArgument, "output_gate_type", gated_by("sigmoid"));
}

TEST_CASE("patterns are Python's") {
  const auto matches = [](std::string_view pattern, std::string_view name) {
    return models::Pattern{pattern}.matches(name);
  };
  CHECK(matches(R"(^model\.layers\.(?:0|1)\.mlp\Z)", "model.layers.1.mlp"));
  CHECK_FALSE(matches(R"(^model\.layers\.(?:0|1)\.mlp\Z)", "model.layers.1.mlp.gate"));
  CHECK_FALSE(matches("layers", "model.layers"));
  CHECK(matches(R"((?i)\AMODEL\.(?P<n>\d{,2})\.(?P=n)(?<!0)$)", "model.12.12"));
  CHECK_ERROR(InvalidArgument, "match limit", matches("(a*)*(a*)*\\d", std::string(60, 'a')));
}

TEST_CASE("DeepSeek's layer for multi-token prediction gives no warning") {
  const TempDir folder;
  write_random_model(folder,
                     replaced(latent_configs()[1], "\"n_group\"",
                              R"("num_nextn_predict_layers": 1, "auto_map": {}, "n_group")"),
                     [](auto& tensors) {
                       tensors.push_back({"model.layers.2.eh_proj.weight", "F32", {8, 8}});
                     });
  const CapturedLog log;
  Model::load_reference(folder.path());
  CHECK(log.text.empty());
}

TEST_CASE("the tokenizer's end token is found in each layout") {
  const TempDir folder;
  folder.write("config.json", llama_with(R"("eos_token_id": 2)"));
  const auto ends = [&] { return models::ModelConfig::load(folder.path()).end_tokens; };
  folder.write("tokenizer_config.json", R"({"eos_token": {"content": "<e>"}})");
  folder.write("added_tokens.json", R"({"<e>": 8})");
  CHECK(ends() == std::vector{2, 8});
  folder.write(
      "tokenizer.json",
      fmt::format(
          R"({{"added_tokens": [{{"id": 5, "content": "<f>"}}, {{"id": 6, "content": "<e>"}}], "model": "{}"}})",
          std::string(20 << 20, 'x')));
  CHECK(ends() == std::vector{2, 6});
  folder.write("special_tokens_map.json", R"({"eos_token": "<f>"})");
  CHECK(ends() == std::vector{2, 5});
}

TEST_SUITE_END();

}  // namespace kjit::test
