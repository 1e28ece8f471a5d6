#include "engine/weight_forms.hpp"

#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {

using models::WeightForms;

TEST_SUITE_BEGIN("unit");

TEST_CASE("by default a form is taken only where it has been measured to pay") {
  const auto packed_bytes = [](const WeightForms& forms, std::string_view text, Arch arch) {
    const models::ModelConfig config = parse_config(text);
    return static_cast<double>(forms.applied_to(config, arch).projection_bytes()) /
           static_cast<double>(config.projection_bytes());
  };
  CHECK(packed_bytes({}, qwen3_8b_config, Arch::sm_90a) == 12.125 / 16);
  CHECK(packed_bytes({}, qwen3_8b_config, Arch::sm_86) == 1);
  CHECK(packed_bytes({.bf12 = true}, qwen3_8b_config, Arch::sm_86) == 12.125 / 16);
  CHECK(packed_bytes({.bf12 = false}, qwen3_8b_config, Arch::sm_90a) == 1);
  CHECK(packed_bytes({}, qwen3_5_0_8b_config, Arch::sm_90a) == doctest::Approx(0.825).epsilon(0.01));

  const auto screens = [](const WeightForms& forms, const models::ModelConfig& config) {
    return forms.applied_to(config, Arch::sm_86).head.screen != nullptr;
  };
  CHECK(screens({}, packed_config(qwen3_8b_config, {"int4"})));
  CHECK_FALSE(screens({}, packed_config(qwen3_8b_config, {"int4", {}, "int8"})));
  CHECK_FALSE(screens({}, parse_config(hybrid_config)));
  CHECK(screens({.exact_head = true}, parse_config(hybrid_config)));
}

TEST_CASE("a pruned model stays in bf16 unless bf12 is asked for") {
  const TempDir folder;
  write_random_model(folder, R"({"model_type": "llama", "vocab_size": 301, "hidden_size": 64,
      "intermediate_size": 768, "num_hidden_layers": 1, "num_attention_heads": 2,
      "max_position_embeddings": 64})");
  const auto chosen = [&](const WeightForms& forms) {
    return forms.suited_to(models::Checkpoint{folder.path()}, Arch::sm_90a).bf12;
  };
  CHECK_FALSE(chosen({}).has_value());
  overwrite(folder, "model.language_model.layers.0.mlp.up_proj.weight", 0, 768L * 64,
            [](std::int64_t i) { return i % 4 < 2 ? 0 : 0.1; });
  CHECK(chosen({}) == false);
  CHECK(chosen({.bf12 = true}) == true);
}

TEST_SUITE_END();

}  // namespace kjit::test
