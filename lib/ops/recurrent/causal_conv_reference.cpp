#include "ops/recurrent/causal_conv.hpp"

namespace kjit::ops {

using Self = Definition<CausalConvSpec>;

std::vector<Sample<CausalConvSpec>> Self::samples() {
  return {{{.channels = 6144}, {{"tokens", 1}}},
          {{DType::f16, 40, 8, false}, {{"tokens", 3}}},
          {{.channels = 264, .width = 2, .bias = true}, {{"tokens", 41}}},
          {{DType::bf16, 264}, {{"tokens", 70}, {"batch", 9}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  Problem problem{.aligned_only = true};
  const Dims rows{add_sequences(problem, sizes, with_options,
                                {"state", spec.dtype, {spec.width - 1, spec.channels}, activation, true}),
                  spec.channels};
  const std::vector<Operand> others{{"x", spec.dtype, rows, activation},
                                    {"weight", spec.dtype, {spec.width, spec.channels}, normal},
                                    {"y", spec.dtype, rows}};
  problem.operands.insert(problem.operands.begin(), others.begin(), others.end());
  if (spec.bias) problem.operands.push_back({"bias", spec.dtype, {spec.channels}, normal});
  problem.work = {problem.work.bytes + bytes_of(others),
                  2.0 * spec.width * static_cast<double>(rows.elements())};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<double>& x = inputs.at("x");
  const std::vector<double>& weight = inputs.at("weight");
  const auto channels = static_cast<std::size_t>(spec.channels);
  const std::size_t slot_size = weight.size() - channels;
  std::vector<Expected> y(x.size(), unwritten);
  std::vector<Expected> states = unchanged(inputs.at("state"));
  for (const auto& [tokens, kept, slot] : sequences_in(inputs, x.size() / channels)) {
    const double* state = &inputs.at("state")[slot * slot_size];
    std::vector<double> all(state, state + slot_size);
    all.insert(all.end(), x.data() + tokens.begin * channels, x.data() + tokens.end * channels);
    for (std::size_t i = 0; i < tokens.size() * channels; ++i) {
      Expected sum{spec.bias ? inputs.at("bias")[i % channels] : 0};
      for (std::size_t tap = 0; tap < weight.size(); tap += channels)
        sum = plus(sum, weight[tap + i % channels] * all[tap + i]);
      y[tokens.begin * channels + i] = spec.silu ? silu(sum) : sum;
    }
    for (int done = 1; done <= tokens.size(); ++done) {
      const int to = slot_after(inputs, {tokens, kept, slot}, tokens.begin + done - 1);
      for (std::size_t i = 0; to >= 0 && i < slot_size; ++i)
        states[to * slot_size + i] = {all[done * channels + i]};
    }
  }
  return {{"y", std::move(y)}, {"state", std::move(states)}};
}

}  // namespace kjit::ops
