#include <kjit/ops/rope_scaling.hpp>

#include "core/parallel.hpp"
#include "ops/rotary/rope.hpp"

namespace kjit::ops {

using Self = Definition<RopeSpec>;

std::vector<Sample<RopeSpec>> Self::samples() {
  using enum DType;
  const YarnScaling yarn{.factor = 4, .original_max_position_embeddings = 32768};
  return {
      {{.heads = 32, .head_dim = 128}, {{"tokens", 130}}},
      {{.dtype = f16, .heads = 5, .head_dim = 256, .rotary_dim = 64, .theta = 1e7}, {{"tokens", 33}}},
      {{.dtype = f32, .heads = 2, .head_dim = 8, .rotary_dim = 6, .pairing_dim = 8}, {{"tokens", 2}}},
      {{.heads = 3, .head_dim = 77, .rotary_dim = 22, .pairing_dim = 42}, {{"tokens", 9}}},
      {{.dtype = f16, .heads = 7, .head_dim = 96, .rotary_dim = 52, .interleaved = true}, {{"tokens", 20}}},
      {{.heads = 8, .head_dim = 64, .frequencies = llama3_frequencies(64, 5e5)}, {{"tokens", 41}}},
      {{.dtype = f32,
        .heads = 4,
        .head_dim = 128,
        .frequencies = yarn_frequencies(128, 1e6, yarn),
        .scale = yarn_scale(yarn)},
       {{"tokens", 64}}},
      {{.dtype = f32, .heads = 2, .head_dim = 1024}, {{"tokens", 5}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const Dims shape{sizes.at("tokens"), spec.heads, spec.head_dim};
  const auto elements = static_cast<double>(shape.elements());
  Problem problem{.operands = {{"x", spec.dtype, shape, activation}, {"y", spec.dtype, shape}},
                  .work = {2 * elements * static_cast<double>(size_of(spec.dtype)), 3 * elements}};
  add_positions(problem, shape[0], with_options);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  Outputs outputs;
  std::vector<Expected>& y = outputs["y"];
  for (const double value : inputs.at("x")) y.push_back({value, 0});

  const Rotary rotary{spec};
  const std::vector<double> frequencies = rotary.frequencies();
  const std::size_t width = static_cast<std::size_t>(spec.heads) * spec.head_dim;
  parallel_for(y.size() / width, [&](std::size_t token) {
    rotary.rotate({&y[token * width], width}, frequencies, position_of(inputs, token));
  });
  return outputs;
}

}  // namespace kjit::ops
