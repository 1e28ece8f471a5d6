#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/parallel.hpp"
#include "ops/matrix/dot.hpp"
#include "ops/quant/quant_linear.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<QuantLinearSpec>;

/// Any integers, and for 2:4 any of the six patterns.
Operand::Generator random_words(device::WeightLayout layout) {
  return [layout](std::int64_t index, double noise) {
    std::uint64_t bits = (std::bit_cast<std::uint64_t>(noise) + index) * 0x9e3779b97f4a7c15;
    bits ^= bits >> 32U;
    auto word = static_cast<std::uint32_t>(bits);
    if (layout.sparse && (index + 1) % layout.thread_words() == 0) {
      constexpr std::array<std::uint32_t, 6> patterns{0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110};
      for (int i = 0; i < 8; ++i, bits /= patterns.size())
        word = word << 4U | patterns.at(bits % patterns.size());
    }
    return static_cast<double>(static_cast<std::int32_t>(word));
  };
}

/// Turns each row into its integers, and gives their scales. The factor and the scale are those of f32.
std::vector<double> quantize_rows(std::vector<double>& x, std::size_t width, Activation activation) {
  const auto most = static_cast<float>(largest_activation(activation));
  std::vector<double> scales;
  for (std::size_t first = 0; first < x.size(); first += width) {
    const std::span row{&x[first], width};
    float largest = 0;
    for (const double value : row) largest = std::max(largest, static_cast<float>(std::abs(value)));
    const float factor = largest == 0 ? 0 : std::min(most / largest, std::numeric_limits<float>::max());
    for (double& value : row) value = std::nearbyint(value * factor);
    scales.push_back(largest / most);
  }
  return scales;
}

/// [outputs, inputs], with the scales of groups applied.
std::vector<double> weights_of(const QuantLinearSpec& spec, const PackedShape& shape, const Inputs& inputs) {
  std::vector<std::uint32_t> words;
  for (const double word : inputs.at("weight")) words.push_back(static_cast<std::int32_t>(word));
  const std::vector<std::int8_t> integers = shape.integers_of(words);
  std::vector<double> weights(integers.begin(), integers.end());
  if (spec.group_size == 0) return weights;
  const std::vector<double>& scales = inputs.at("scales");
  parallel_for(shape.outputs, [&](std::size_t row) {
    for (int input = 0; input < shape.inputs; ++input) {
      double& weight = weights[row * shape.inputs + input];
      weight *= scales[shape.scale_index(row, input / spec.group_size)];
      if (spec.tensor_cores) weight = round_to(spec.dtype, weight);
    }
  });
  return weights;
}

}  // namespace

std::vector<Sample<QuantLinearSpec>> Self::samples() {
  using enum DType;
  using enum Sparsity;
  using enum Activation;
  return {{{bf16, 4096, 4096}, {{"rows", 3}}},
          {{f16, 352, 203, 4, none, 32, floating, true}, {{"rows", 300}}},
          {{bf16, 1056, 136, 6, two_of_four, 0, int8, true}, {{"rows", 77}}},
          {{bf16, 288, 72, 4, two_of_four, 0, int4, false, f32}, {{"rows", 21}}},
          {{f16, 160, 67, 8, two_of_four, 64, floating, true, f32, false}, {{"rows", 11}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const std::int64_t rows = sizes.at("rows");
  const PackedShape shape{spec};
  const auto scale = [typical = 2 / std::sqrt(spec.in_features) / shape.layout.offset()](
                         std::int64_t index, double noise) { return typical * cache_scale(index, noise); };
  Problem problem{.operands = {{"x", spec.dtype, {rows, spec.in_features}, activation},
                               {"weight", DType::i32, shape.weight(), random_words(shape.layout)},
                               {"scales", spec.dtype, shape.scales(), scale},
                               {"y", spec.output_dtype.value_or(spec.dtype), {rows, spec.out_features}}},
                  .aligned_only = true};
  if (spec.bias) problem.operands.push_back({"bias", spec.dtype, {spec.out_features}, normal});
  const double dense = 2.0 * static_cast<double>(rows) * spec.out_features * spec.in_features;
  problem.work = {bytes_of(problem.operands), shape.layout.sparse ? dense / 2 : dense,
                  shape.layout.sparse ? dense / 2 : 0};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const PackedShape shape{spec};
  const bool integer = spec.activation != Activation::floating;
  std::vector<double> x = inputs.at("x");
  const auto token_scales = integer ? quantize_rows(x, shape.inputs, spec.activation) : std::vector<double>{};
  const double roundings = integer ? 0 : spec.tensor_cores ? tensor_core_roundings(shape.inputs) : 8;

  Outputs outputs;
  std::vector<Expected>& y = outputs["y"] =
      multiply_rows(x, weights_of(spec, shape, inputs), shape.inputs, roundings);
  const std::vector<double>& scales = inputs.at("scales");
  for (std::size_t i = 0; i < y.size(); ++i) {
    const std::size_t feature = i % shape.outputs;
    if (integer)
      y[i] = times(times(y[i], 1), token_scales[i / shape.outputs]);  // the sum becomes an f32 first
    if (spec.group_size == 0) y[i] = times(y[i], scales[shape.scale_index(feature, 0)]);
    if (spec.bias) y[i] = plus(y[i], inputs.at("bias")[feature]);
  }
  return outputs;
}

}  // namespace kjit::ops
