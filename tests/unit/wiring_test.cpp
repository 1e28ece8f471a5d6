#include "support/wiring.hpp"

#include "engine/composed/plan.hpp"
#include "engine/reference/steps.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {
namespace {

std::vector<float> last_logits(const Model& model) {
  Decoder decoder{model};
  decoder.prefill(random_tokens(5));
  return decoder.logits();
}

detail::ModelState& changeable(const Model& model) {
  return const_cast<detail::ModelState&>(state_of(model));
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("a side branch adds what its steps say") {
  const TempDir folder;
  write_random_model(folder, cache_configs()[2]);
  const Model branched = Model::load_reference(folder.path());
  add_side_branches(branched);
  const Model doubled = Model::load_reference(folder.path());
  for (const models::Layer& layer : state_of(doubled).config.layers) {
    for (float& weight : changeable(doubled).on_cpu.at(layer.back().as<models::Projection>()->slabs[0]))
      weight *= 2;
  }
  CHECK(largest_difference(last_logits(branched), last_logits(doubled)) < 1e-4);

  const models::ModelConfig& config = state_of(branched).config;
  CHECK(models::ComposedPlan{config, Arch::sm_90a, DType::bf16, 10}.buffers == 3);
  CHECK(models::ComposedPlan{state_of(doubled).config, Arch::sm_90a, DType::bf16, 10}.buffers == 2);
  CHECK_ERROR(Unavailable, "no side branch", models::MegakernelPlan{config, Arch::sm_90a, {132}});
}

TEST_CASE("a layer's hidden state is what the head of a model that ended there would read") {
  for (const std::string& config : cache_configs()) {
    const TempDir folder;
    write_random_model(folder, config);
    const Model model = Model::load_reference(folder.path());
    const std::vector<float> states =
        hidden_states(model, DecoderEngine::reference, {1, 0}, random_tokens(5));
    detail::ModelState& state = changeable(model);
    for (const int tap : {0, 1}) {
      const float* end = states.data() + (tap + 1) * 5 * state.config.hidden;
      CHECK(models::ReferenceSteps{state.on_cpu}.logits(
                state.config.head, {{end - state.config.hidden, end}})[0] == last_logits(model));
      state.config.layers.pop_back();
    }
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
