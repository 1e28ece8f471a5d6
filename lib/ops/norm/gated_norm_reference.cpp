#include <cmath>
#include <numeric>

#include "ops/norm/gated_norm.hpp"

namespace kjit::ops {

using Self = Definition<GatedNormSpec>;

std::vector<Sample<GatedNormSpec>> Self::samples() {
  return {{{.heads = 16, .head_dim = 128}, {{"tokens", 5}}},
          {{DType::f16, 3, 328, 1e-5}, {{"tokens", 9}}},
          {{.heads = 5, .head_dim = 24, .normalize = false, .sigmoid = true}, {{"tokens", 7}}},
          {{.heads = 2, .head_dim = 64, .normalize = false, .gelu = true}, {{"tokens", 3}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const Dims heads{sizes.at("tokens"), spec.heads, spec.head_dim};
  Problem problem{.operands = {{"x", spec.dtype, heads, activation},
                               {"gate", spec.dtype, heads, activation},
                               {"y", spec.dtype, heads}},
                  .aligned_only = true};
  if (spec.normalize) problem.operands.push_back({"weight", DType::f32, {spec.head_dim}, norm_weight});
  problem.work = {bytes_of(problem.operands), 8 * static_cast<double>(heads.elements())};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  constexpr double roundings = 16;  // of the sum of squares, its root and the products
  const std::vector<double>& x = inputs.at("x");
  const std::vector<double>& gate = inputs.at("gate");
  std::vector<Expected> y;
  for (std::size_t first = 0; first < x.size(); first += spec.head_dim) {
    const double* row = &x[first];
    const double scale =
        1 / std::sqrt(std::inner_product(row, row + spec.head_dim, row, 0.0) / spec.head_dim + spec.epsilon);
    for (int i = 0; i < spec.head_dim; ++i) {
      const Expected opening = spec.sigmoid ? sigmoid(gate[first + i])
                               : spec.gelu  ? gelu_tanh({gate[first + i]})
                                            : silu({gate[first + i]});
      const Expected product =
          times(opening, spec.normalize ? row[i] * scale * inputs.at("weight")[i] : row[i]);
      y.push_back({product.value, product.slack + roundings * f32_roundoff * std::abs(product.value)});
    }
  }
  return {{"y", std::move(y)}};
}

}  // namespace kjit::ops
