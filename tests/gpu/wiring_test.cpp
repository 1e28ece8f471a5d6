#include "support/wiring.hpp"

#include "support/gpu.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(GpuModels, "each engine gives the hidden states of chosen layers") {
  for (const std::string& config : {cache_configs()[0], cache_configs()[1]}) {
    const Model model = load(config);
    const Model exact = Model::load_reference(folder.path());
    for (const int count : {1, 5}) {
      const auto states = [&](const Model& own, DecoderEngine engine) {
        return hidden_states(own, engine, {1, 0}, random_tokens(count));
      };
      const std::vector<float> expected = states(exact, DecoderEngine::reference);
      const double size = mean_difference(expected, std::vector<float>(expected.size()));
      for (const DecoderEngine engine : {DecoderEngine::composed, DecoderEngine::megakernel})
        CHECK(mean_difference(states(model, engine), expected) < size / 32);  // eight roundings to bf16
    }
  }
}

TEST_CASE_FIXTURE(GpuModels, "the composed engine runs a side branch") {
  const Model model = load(cache_configs()[2]);
  const Model exact = Model::load_reference(folder.path());
  const auto error = [&] {
    return mean_difference(hidden_states(model, DecoderEngine::composed, {1}, random_tokens(50)),
                           hidden_states(exact, DecoderEngine::reference, {1}, random_tokens(50)));
  };
  const double plain = error();
  add_side_branches(model);
  CHECK(error() > 10 * plain);
  add_side_branches(exact);
  CHECK(error() < 3 * plain);  // the MLPs weigh twice as much
}

TEST_CASE_FIXTURE(GpuModels, "both engines run the snippets that steps carry") {
  const Model model = load(cache_configs()[0]);
  const Model exact = Model::load_reference(folder.path());
  const std::vector<float> before = hidden_states(exact, DecoderEngine::reference, {1}, random_tokens(5));
  add_own_formulas(model);
  add_own_formulas(exact);
  const std::vector<float> expected = hidden_states(exact, DecoderEngine::reference, {1}, random_tokens(5));
  for (const DecoderEngine engine : {DecoderEngine::composed, DecoderEngine::megakernel})
    CHECK(mean_difference(hidden_states(model, engine, {1}, random_tokens(5)), expected) <
          mean_difference(before, expected) / 20);
}

TEST_SUITE_END();

}  // namespace kjit::test
