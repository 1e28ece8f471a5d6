// What every engine must make of the names that steps read and write.
#pragma once

#include "engine/model_state.hpp"
#include "ops/element.hpp"
#include "support/support.hpp"

namespace kjit::test {

/// Changes a model that has no cache yet. Each MLP is there twice, side by side, on the same norm.
inline void add_side_branches(const Model& model) {
  for (models::Layer& layer : const_cast<models::ModelConfig&>(state_of(model).config).layers) {
    std::array branch{layer.end()[-2], layer.back()};
    branch[0].output = branch[1].input = models::Value{100};
    layer.insert(layer.end() - 1, branch.begin(), branch.end());
  }
}

/// Likewise. Its gates and its scores get snippets that no family has.
inline void add_own_formulas(const Model& model) {
  const models::Gate gate{"fmaxf(gate, 0.F) * (up + 1)",
                          [](float own, float up) { return std::max(own, 0.0F) * (up + 1); }};
  for (models::Layer& layer : const_cast<models::ModelConfig&>(state_of(model).config).layers) {
    for (models::Step& step : layer) {
      models::for_each_projection(step,
                                  [&](models::Projection& own) { own.gate = own.gate ? gate : own.gate; });
      if (auto* moe = std::get_if<models::Moe>(&step.op)) moe->gate = gate;
      if (auto* attention = std::get_if<models::Attention>(&step.op))
        attention->score = {"-2 * score", [](float score) { return -2 * score; }};
    }
  }
}

/// [taps, tokens, hidden], of one pass.
inline std::vector<float> hidden_states(const Model& model, DecoderEngine engine, std::vector<int> taps,
                                        std::span<const int> tokens) {
  detail::CacheState cache{model, {.sequences = 1, .max_context = 100}, {.taps = std::move(taps)}};
  cache.forward(std::array{Feed{cache.blocks.add(), tokens}}, engine);
  REQUIRE(cache.runner.latest_engine == engine);
  const TensorView& all = cache.runner.buffers->hidden_states;
  std::vector<std::byte> bytes(models::bytes_of(all));
  if (cache.runner.gpu != nullptr) {
    cache.runner.gpu->arena.stream.copy(bytes.data(), all.data, bytes.size());
    cache.runner.gpu->arena.stream.synchronize();
  } else {
    std::copy_n(static_cast<const std::byte*>(all.data), bytes.size(), bytes.begin());
  }
  std::vector<float> values;
  for (std::int64_t tap = 0; tap < all.shape[0]; ++tap) {
    for (std::int64_t i = 0; i < std::ssize(tokens) * all.shape[2]; ++i)
      values.push_back(static_cast<float>(
          ops::read_element(all.dtype, &bytes[(tap * all.strides[0] + i) * size_of(all.dtype)])));
  }
  return values;
}

}  // namespace kjit::test
