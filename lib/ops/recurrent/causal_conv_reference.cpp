#include "ops/recurrent/causal_conv.hpp"

namespace kjit::ops {

using Self = Definition<CausalConvSpec>;

std::vector<Sample<CausalConvSpec>> Self::samples() {
  return {{{.channels = 6144}, {{"tokens", 1}}},
          {{DType::f16, 40, 8, false}, {{"tokens", 3}}},
          {{DType::bf16, 264, 2}, {{"tokens", 41}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const Dims rows{sizes.at("tokens"), spec.channels};
  Problem problem{.operands = {{"x", spec.dtype, rows, activation},
                               {"weight", spec.dtype, {spec.width, spec.channels}, normal},
                               {"state", spec.dtype, {spec.width - 1, spec.channels}, activation, true},
                               {"y", spec.dtype, rows}},
                  .aligned_only = true};
  problem.work = {bytes_of(problem.operands), 2.0 * spec.width * static_cast<double>(rows.elements())};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<double>& x = inputs.at("x");
  const std::vector<double>& weight = inputs.at("weight");
  const auto channels = static_cast<std::size_t>(spec.channels);
  std::vector<double> all = inputs.at("state");
  all.insert(all.end(), x.begin(), x.end());
  Outputs outputs{{"y", {}}};
  for (std::size_t i = 0; i < x.size(); ++i) {
    Expected sum;
    for (std::size_t tap = 0; tap < weight.size(); tap += channels)
      sum = plus(sum, weight[tap + i % channels] * all[tap + i]);
    outputs["y"].push_back(spec.silu ? silu(sum) : sum);
  }
  for (std::size_t i = x.size(); i < all.size(); ++i) outputs["state"].push_back({all[i]});
  return outputs;
}

}  // namespace kjit::ops
