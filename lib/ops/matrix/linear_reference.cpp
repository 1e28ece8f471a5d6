#include <cmath>

#include "ops/matrix/dot.hpp"
#include "ops/matrix/linear.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<LinearSpec>;

Expected gated(const LinearSpec& spec, Expected gate, Expected up) {
  const auto [value, slack] = spec.geglu ? gelu_tanh(gate) : silu(gate);
  return {value * up.value, slack * (std::abs(up.value) + up.slack) + std::abs(value) * up.slack};
}

}  // namespace

std::vector<Sample<LinearSpec>> Self::samples() {
  using enum DType;
  return {
      {{.in_features = 4096, .out_features = 4096}, {{"rows", 3}}},
      {{.dtype = f16, .in_features = 200, .out_features = 328, .bias = true, .residual = true},
       {{"rows", 530}}},
      {{.in_features = 1032, .out_features = 104, .bias = true, .swiglu = true, .output_dtype = f32},
       {{"rows", 77}}},
      {{.in_features = 520, .out_features = 72, .output_dtype = f32, .geglu = true, .batch_invariant = true},
       {{"rows", 40}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const std::int64_t rows = sizes.at("rows");
  const int weight_rows = spec.out_features * (is_gated(spec) ? 2 : 1);
  const auto weight = [scale = 1 / std::sqrt(spec.in_features)](std::int64_t /*index*/, double noise) {
    return scale * noise;
  };
  Problem problem{.operands = {{"x", spec.dtype, {rows, spec.in_features}, activation},
                               {"weight", spec.dtype, {weight_rows, spec.in_features}, weight},
                               {"y", spec.output_dtype.value_or(spec.dtype), {rows, spec.out_features}}},
                  .aligned_only = true};
  if (spec.bias) problem.operands.push_back({"bias", spec.dtype, {weight_rows}, normal});
  if (spec.residual)
    problem.operands.push_back({"residual", spec.dtype, {rows, spec.out_features}, activation});
  problem.work = {bytes_of(problem.operands),
                  2.0 * static_cast<double>(rows) * weight_rows * spec.in_features};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const auto width = static_cast<std::size_t>(spec.out_features);
  const std::size_t weight_rows = width * (is_gated(spec) ? 2 : 1);
  std::vector<Expected> sums = multiply_rows(inputs.at("x"), inputs.at("weight"), spec.in_features,
                                             tensor_core_roundings(spec.in_features));
  if (spec.bias) {
    const std::vector<double>& bias = inputs.at("bias");
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = plus(sums[i], bias[i % weight_rows]);
  }

  Outputs outputs;
  std::vector<Expected>& y = outputs["y"];
  for (std::size_t row = 0; row < sums.size(); row += weight_rows) {
    for (std::size_t i = row; i < row + width; ++i)
      y.push_back(is_gated(spec) ? gated(spec, sums[i], sums[i + width]) : sums[i]);
  }
  if (spec.residual) {
    const std::vector<double>& residual = inputs.at("residual");
    for (std::size_t i = 0; i < y.size(); ++i) y[i] = plus(y[i], residual[i]);
  }
  return outputs;
}

}  // namespace kjit::ops
