// The float64 reference of what follows a layer's product, whatever its weights.
#pragma once

#include <cmath>

#include "ops/matrix/product.hpp"
#include "ops/snippet_reference.hpp"

namespace kjit::ops {

void add_epilogue_operands(Problem& problem, const auto& spec, std::int64_t rows) {
  const Dims shape{rows, spec.out_features};
  problem.operands.push_back({"y", spec.output_dtype.value_or(spec.dtype), shape});
  if (spec.bias)
    problem.operands.push_back({"bias", spec.dtype, {spec.out_features * (is_gated(spec) ? 2 : 1)}, normal});
  if (spec.residual) problem.operands.push_back({"residual", spec.dtype, shape, activation});
}

/// Of each sum, or of each gate's pair.
inline std::vector<Expected> run_epilogue(const Inputs& inputs, std::span<const Expected> sums,
                                          std::size_t width, bool gated) {
  constexpr int each = 5;
  std::vector<Expected> arguments;
  for (std::size_t i = 0; i < sums.size() / (gated ? 2 : 1); ++i) {
    const std::size_t row = i / width;
    const std::size_t first = gated ? i + row * width : i;
    arguments.insert(arguments.end(), {sums[first],
                                       gated ? sums[first + width] : Expected{1},
                                       {static_cast<double>(row)},
                                       {static_cast<double>(i % width)},
                                       {}});
  }
  std::vector<Expected> y =
      run_within_slack(inputs.run_snippet, "Epilogue", arguments, each, {0, gated ? 2 : 1});
  // Terms that cancel, as in GELU's tail, leave roundings of the size of the sums.
  for (std::size_t i = 0; i < y.size(); ++i)
    y[i].slack += 4 * f32_roundoff * std::abs(arguments[i * each].value * arguments[i * each + 1].value);
  return y;
}

/// `sums` has a column for each row of the weights.
Outputs finish_layer(std::vector<Expected> sums, const auto& spec, const Inputs& inputs) {
  const auto width = static_cast<std::size_t>(spec.out_features);
  const std::size_t weight_rows = width * (is_gated(spec) ? 2 : 1);
  if (spec.bias) {
    const std::vector<double>& bias = inputs.at("bias");
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = plus(sums[i], bias[i % weight_rows]);
  }
  const auto gated = [&](Expected gate, Expected up) {
    const auto [value, slack] = spec.geglu ? gelu_tanh(gate) : silu(gate);
    return Expected{value * up.value, slack * (std::abs(up.value) + up.slack) + std::abs(value) * up.slack};
  };

  Outputs outputs;
  std::vector<Expected>& y = outputs["y"];
  if (!spec.epilogue.empty()) y = run_epilogue(inputs, sums, width, is_gated(spec));
  for (std::size_t row = 0; spec.epilogue.empty() && row < sums.size(); row += weight_rows) {
    for (std::size_t i = row; i < row + width; ++i)
      y.push_back(is_gated(spec) ? gated(sums[i], sums[i + width]) : sums[i]);
  }
  if (spec.residual) {
    const std::vector<double>& residual = inputs.at("residual");
    for (std::size_t i = 0; i < y.size(); ++i) y[i] = plus(y[i], residual[i]);
  }
  return outputs;
}

}  // namespace kjit::ops
