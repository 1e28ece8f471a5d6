#include <cmath>

#include "ops/norm/gated_norm.hpp"

namespace kjit::ops {

using Self = Definition<GatedNormSpec>;

std::vector<Sample<GatedNormSpec>> Self::samples() {
  return {{{.heads = 16, .head_dim = 128}, {{"tokens", 5}}},
          {{DType::f16, 3, 328, 1e-5}, {{"tokens", 9}}},
          {{.heads = 5, .head_dim = 24, .normalize = false, .sigmoid = true}, {{"tokens", 7}}},
          {{.heads = 2, .head_dim = 64, .normalize = false, .gelu = true}, {{"tokens", 3}}},
          {{.heads = 3, .head_dim = 520, .gate_first = true}, {{"tokens", 6}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const Dims heads{sizes.at("tokens"), spec.heads, spec.head_dim};
  Problem problem{.operands = {{"x", spec.dtype, heads, activation},
                               {"gate", spec.dtype, heads, activation},
                               {"y", spec.dtype, heads}},
                  .aligned_only = true};
  if (spec.normalize)
    problem.operands.push_back(
        {"weight", DType::f32, {(spec.gate_first ? spec.heads : 1) * spec.head_dim}, norm_weight});
  problem.work = {bytes_of(problem.operands), 8 * static_cast<double>(heads.elements())};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  constexpr double roundings = 16;  // of the sum of squares, its root and the products
  const std::vector<double>& x = inputs.at("x");
  const std::vector<double>& gate = inputs.at("gate");
  std::vector<Expected> y;
  for (std::size_t first = 0; first < x.size(); first += spec.head_dim) {
    std::vector<Expected> gated;
    double squares = 0;
    double doubt = 0;  // of half of those
    for (std::size_t i = first; i < first + spec.head_dim; ++i) {
      const auto [value, slack] = gated.emplace_back(times(spec.sigmoid ? sigmoid(gate[i])
                                                           : spec.gelu  ? gelu_tanh({gate[i]})
                                                                        : silu({gate[i]}),
                                                           x[i]));
      squares += spec.gate_first ? value * value : x[i] * x[i];
      doubt += spec.gate_first ? std::abs(value) * slack : 0;
    }
    const double scale = 1 / std::sqrt(squares / spec.head_dim + spec.epsilon);
    const double share = roundings * f32_roundoff + doubt * scale * scale / spec.head_dim;
    for (std::size_t i = 0; i < gated.size(); ++i) {
      const double factor =
          spec.normalize ? scale * inputs.at("weight")[(first + i) % inputs.at("weight").size()] : 1;
      y.push_back(
          {gated[i].value * factor, std::abs(factor) * (gated[i].slack + share * std::abs(gated[i].value))});
    }
  }
  return {{"y", std::move(y)}};
}

}  // namespace kjit::ops
