#include "support/drafts.hpp"

#include "core/json.hpp"
#include "ops/tokens/sample.hpp"
#include "support/gpu.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"
#include "support/traffic.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("gpu");

TEST_CASE("drafts change nothing on the megakernel, with a recurrent state or a window") {
  constexpr std::string_view mamba = R"({"model_type": "nemotron_h", "vocab_size": 301, "hidden_size": 32,
      "num_hidden_layers": 2, "hybrid_override_pattern": "M*", "num_attention_heads": 2, "num_key_value_heads": 1,
      "head_dim": 16, "mamba_num_heads": 4, "n_groups": 2, "mamba_head_dim": 16, "ssm_state_size": 16})";
  check_together<GpuModels>(std::array{0, 1, 2}, [&](GpuModels& own, int i) {
    check_drafts([&](std::string_view config) { return own.load(config); },
                 i < 2 ? cache_configs()[i] : std::string{mamba}, i == 1 ? 15 : 4);
  });
}

TEST_CASE_FIXTURE(GpuModels, "nor do they with the sm_86 code") {
  use_code_for(Arch::sm_86);
  check_drafts([&](std::string_view config) { return load(config); }, cache_configs()[0], 4);
}

TEST_CASE("a decoder and a scheduler give the same bits, with drafts and without") {
  const std::string llama = replaced(cache_configs()[2], R"("mistral", "sliding_window": 130)", R"("llama")");
  check_together<GpuModels>(
      std::array{llama, cache_configs()[0]}, [](GpuModels& own, const std::string& config) {
        check_one_loop([&](std::string_view each) { return own.load(each); }, config, 200);
      });
}

TEST_CASE_FIXTURE(GpuModels, "drafts keep the distribution on both engines") {
  constexpr int samples = 6400;
  constexpr double temperature = 4;
  const std::string config = replaced(cache_configs()[0], "301", "4");
  const Model near = load(near_config(config));
  const Model model = load(config);
  Decoder exact = Decoder::load_reference(folder.path());
  std::array<double, 64> expected{};  // of the first three tokens
  for (int cell = 0; cell < 64; ++cell) {
    exact.reset();
    exact.step(1);
    expected.at(cell) = samples;
    for (const int token : {cell / 16, cell / 4 % 4, cell % 4}) {
      std::vector<float> logits = exact.logits();
      for (float& logit : logits) logit /= temperature;
      expected.at(cell) *= std::exp(ops::LogProbs{logits}.of(token));
      exact.step(token);
    }
  }
  for (const DecoderEngine engine : {DecoderEngine::composed, DecoderEngine::megakernel}) {
    Scheduler scheduler{model,
                        {.sequences = 4,
                         .max_context = 400,
                         .engine = engine,
                         .drafts = 3,
                         .draft_model = near,
                         .always_draft = true}};
    REQUIRE(scheduler.engine() == engine);
    std::vector<Request> requests(
        samples,
        {.prompt = {1}, .max_tokens = 5, .temperature = temperature, .end_tokens = std::vector<int>{}});
    for (int i = 0; i < samples; ++i) requests[i].seed = i;
    std::array<int, 64> found{};
    for (const ReplyPart& reply : answer_shuffled(scheduler, requests, 0))
      ++found.at(16 * reply.tokens[0] + 4 * reply.tokens[1] + reply.tokens[2]);
    double chi_squared = 0;
    for (int cell = 0; cell < 64; ++cell)
      chi_squared += std::pow(found.at(cell) - expected.at(cell), 2) / expected.at(cell);
    MESSAGE(to_string(engine), ": chi-squared is ", chi_squared);
    CHECK(chi_squared < 104);  // which 63 degrees of freedom pass once in 1,000 times
    CHECK(scheduler.draft_counts().accepted > samples);
  }
}

TEST_CASE_FIXTURE(GpuModels, "kjit bench times a check of drafts") {
  folder.write("config.json", cache_configs()[0]);
  const ProcessResult result = run_kjit(
      {"bench", "--model", folder.path(), "--random-weights", "--generate=5", "--drafts=4", "--json"});
  REQUIRE_MESSAGE(result.status == 0, result.errors);
  CHECK(Json::parse(result.output).at("checks_per_second").number() > 10);
}

TEST_SUITE_END();

}  // namespace kjit::test
