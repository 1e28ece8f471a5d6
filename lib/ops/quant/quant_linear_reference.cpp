#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/parallel.hpp"
#include "ops/matrix/dot.hpp"
#include "ops/matrix/epilogue_reference.hpp"
#include "ops/quant/quant_linear.hpp"
#include "ops/quant/rounded_rows.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<QuantLinearSpec>;

/// Any numbers but NaN, and for 2:4 any of the six patterns.
Operand::Generator random_words(device::WeightLayout layout) {
  return [layout](std::int64_t index, double noise) {
    std::uint64_t bits = (std::bit_cast<std::uint64_t>(noise) + index) * 0x9e3779b97f4a7c15;
    bits ^= bits >> 32U;
    auto word = static_cast<std::uint32_t>(bits);
    if (layout.type == WeightType::e4m3)
      word &= ~(word >> 6U & word >> 5U & word >> 4U & word >> 3U & 0x01010101U);
    if (layout.sparse && (index + 1) % layout.thread_words() == 0) {
      constexpr std::array<std::uint32_t, 6> patterns{0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110};
      for (int i = 0; i < 8; ++i, bits /= patterns.size())
        word = word << 4U | patterns.at(bits % patterns.size());
    }
    return static_cast<double>(static_cast<std::int32_t>(word));
  };
}

/// Bytes for groups that vary by a few powers of two, and for NVFP4's rows scales of about 2^-14.
Operand::Generator random_fp4_scales(const PackedShape& shape) {
  return [shape](std::int64_t index, double noise) {
    const auto random = static_cast<int>(std::bit_cast<std::uint64_t>(noise) * 0x9e3779b97f4a7c15 >> 56U);
    if (shape.layout.type == WeightType::mxfp4) return 116.0 + random % 6;
    if (index % shape.tile_scale_bytes() >= shape.layout.own_scales_offset(shape.inputs))
      return index % 4 == 3 ? 56.0 : random;
    return random < 16 ? 1.0 * random : 79.0 + random % 48;  // with some zeros and subnormals
  };
}

/// x as the tensor cores get it: times `scales`, if it has any, it is x again.
struct Activations {
  Activations(const QuantLinearSpec& spec, const Inputs& inputs)
      : values{inputs.at("x")},
        shape{std::ssize(values) / spec.in_features, spec.in_features, spec.group_size} {
    if (inputs.contains("x_scales")) {
      scales = inputs.at("x_scales");
    } else if (is_rounded(spec)) {
      round(spec.activation,
            inputs.contains("input_scale") ? static_cast<float>(inputs.at("input_scale")[0]) : 0);
    }
    for (std::size_t i = 0; spec.reordered && i < values.size(); ++i) {
      const std::size_t input = i % shape.width;
      values[i] = inputs.at("x")[i - input + static_cast<std::size_t>(inputs.at("order")[input])];
    }
  }

  /// The factor and the scale are those of f32.
  void round(Activation activation, float fixed_scale) {
    const auto most = static_cast<float>(largest_activation(activation));
    scales.resize(shape.scales().elements());
    shape.for_each_group(std::span{values}, [&](std::span<double> group, std::size_t index) {
      float largest = 0;
      for (const double value : group) largest = std::max(largest, static_cast<float>(std::abs(value)));
      const float factor = fixed_scale != 0 ? 1 / fixed_scale
                           : largest == 0   ? 0
                                            : std::min(most / largest, std::numeric_limits<float>::max());
      for (double& value : group) {
        value = activation == Activation::fp8
                    ? round_to(DType::e4m3, round_to(DType::f32, value * factor))
                    : std::clamp<double>(std::nearbyint(value * factor), -most - 1, most);
      }
      scales[index] = fixed_scale != 0 ? fixed_scale : largest / most;
    });
  }

  std::vector<double> values;
  RoundedRows shape;
  std::vector<double> scales;
};

/// The kernel keeps a scale that `dtype` does not hold as the sum of two that it does.
double rounded_weight(DType dtype, double value, double scale) {
  const double most = round_to(dtype, scale);
  return round_to(dtype, value * most + round_to(dtype, value * round_to(dtype, scale - most)));
}

/// [rows, inputs], with the scales of groups applied.
std::vector<double> weights_of(const QuantLinearSpec& spec, const PackedShape& shape, const Inputs& inputs) {
  std::vector<std::uint32_t> words;
  for (const double word : inputs.at("weight")) words.push_back(static_cast<std::int32_t>(word));
  const std::vector<std::int8_t> integers = shape.integers_of(words);
  std::vector<double> weights(integers.size());
  const std::vector<double>& scales = inputs.at("scales");
  const double* zeros = spec.zero_points ? inputs.at("zeros").data() : nullptr;
  LooseWeights fp4;
  if (spec.fp4) {
    const std::vector<std::uint8_t> bytes{scales.begin(), scales.end()};
    fp4 = shape.unpack_scales(std::as_bytes(std::span{bytes}));
    fp4.row_scales.resize(shape.rows(), 1);
  }
  parallel_for(shape.rows(), [&](std::size_t row) {
    for (int input = 0; input < shape.inputs; ++input) {
      const std::size_t place = shape.place_of(static_cast<int>(row), shape.layout.group_of(input));
      double& weight = weights[row * shape.inputs + input];
      weight = number_of(integers[row * shape.inputs + input], shape.layout.type) -
               (zeros != nullptr ? zeros[place] : 0);
      if (spec.fp4)
        weight *= double{fp4.scales[row * shape.groups() + input / spec.group_size]} * fp4.row_scales[row];
      if (spec.group_size == 0 || spec.fp4) continue;
      const double scale = scales[place / shape.layout.rows_to_a_scale()];
      weight =
          spec.tensor_cores && !is_rounded(spec) ? rounded_weight(spec.dtype, weight, scale) : weight * scale;
    }
  });
  return weights;
}

/// An FP8 instruction cuts its 32 terms and the sum so far to 14 bits, at the size of the largest. The root
/// of the terms' squares bounds that of any term, and thrice it that of a sum. The terms' cuts have mixed
/// signs, so they get six deviations, and the sum's one place for each instruction of a run.
void allow_for_fp8_sums(const QuantLinearSpec& spec, std::vector<double> x, std::vector<double> weights,
                        std::span<Expected> sums) {
  const double run =
      std::min<int>(spec.group_size == 0 ? device::fp8_run : device::fp8_group, spec.in_features);
  const double places = 6 * std::sqrt(run / 3) + 3 * run / 32;
  for (double& value : x) value *= value;
  for (double& value : weights) value *= value;
  const std::vector<Expected> squares = multiply_rows(x, weights, spec.in_features, 0);
  for (std::size_t i = 0; i < sums.size(); ++i)
    sums[i].slack += places * 0x1p-13 * std::sqrt(squares[i].value);
}

}  // namespace

std::vector<double> scaled_weights(const QuantLinearSpec& spec, const Inputs& inputs) {
  const PackedShape shape{spec};
  std::vector<double> weights = weights_of(spec, shape, inputs);
  const std::vector<double>& scales = inputs.at("scales");
  for (std::size_t i = 0; spec.group_size == 0 && i < weights.size(); ++i)
    weights[i] *= scales[shape.place_of(static_cast<int>(i / shape.inputs), 0)];
  return weights;
}

std::vector<Sample<QuantLinearSpec>> Self::samples() {
  using enum DType;
  using enum Sparsity;
  using enum Activation;
  return {
      {{bf16, 4096, 4096, 6, two_of_four}, {{"rows", 3}}},
      {{f16, 352, 203, 4, none, 32, floating, true}, {{"rows", 300}}},
      {{bf16, 1056, 136, 6, two_of_four, 0, int8, true}, {{"rows", 77}}},
      {{bf16, 288, 72, 4, two_of_four, 0, int4, false, f32}, {{"rows", 21}}},
      {{f16, 160, 67, 8, two_of_four, 64, floating, true, f32, false}, {{"rows", 11}}},
      {{.in_features = 416,
        .out_features = 104,
        .bits = 4,
        .bias = true,
        .swiglu = true,
        .zero_points = true,
        .scale_dtype = f16,
        .reordered = true},
       {{"rows", 40}}},
      {{.in_features = 672, .out_features = 136, .bits = 8, .activation = fp8, .residual = true, .fp8 = true},
       {{"rows", 201}}},
      {{.in_features = 256,
        .out_features = 48,
        .bits = 4,
        .inputs = {{"limit", f32}},
        .epilogue = "fminf(gate, limit[column]) * (up + row)"},
       {{"rows", 70}}},
      {{.in_features = 352,
        .out_features = 136,
        .bits = 4,
        .group_size = 16,
        .bias = true,
        .swiglu = true,
        .fp4 = true},
       {{"rows", 50}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const std::int64_t rows = sizes.at("rows");
  const PackedShape shape{spec};
  const double typical =
      2 / std::sqrt(spec.in_features) / (is_integer(shape.layout.type) ? shape.layout.offset() : 200);
  const auto near = [](double size) {
    return [size](std::int64_t index, double noise) { return size * cache_scale(index, noise); };
  };
  Problem problem{.operands = {{"x", spec.dtype, {rows, spec.in_features}, activation},
                               {"weight", DType::i32, shape.weight(), random_words(shape.layout)},
                               {"scales", shape.scale_dtype(), shape.scales(),
                                spec.fp4 ? random_fp4_scales(shape) : near(typical)}},
                  .aligned_only = true};
  add_epilogue_operands(problem, spec, rows);
  if (spec.zero_points) {
    problem.operands.push_back({"zeros", DType::i8, shape.zeros(),
                                [limit = shape.layout.offset()](std::int64_t /*index*/, double noise) {
                                  return std::clamp<double>(noise * limit, -limit, limit - 1);
                                }});
  }
  if (spec.reordered) {
    Numbers order(spec.in_features);
    for (int i = 0; i < spec.in_features; ++i) order[i] = i % 32 * (spec.in_features / 32) + i / 32;
    problem.operands.push_back({"order", DType::i32, {spec.in_features}, listed(order)});
  }
  // An odd count of rows takes one option, and an even count the other.
  if (with_options && is_rounded(spec) && spec.group_size == 0 && rows % 2 == 0) {
    problem.operands.push_back(
        {"input_scale", DType::f32, {1}, near(16.0 / largest_activation(spec.activation))});
  } else if (with_options && spec.activation == Activation::fp8) {
    problem.operands[0].dtype = DType::e4m3;
    problem.operands.push_back(
        {"x_scales", DType::f32, RoundedRows{rows, spec.in_features, spec.group_size}.scales(), cache_scale});
  }
  const double dense = 2.0 * static_cast<double>(rows) * shape.rows() * spec.in_features;
  problem.work = {bytes_of(problem.operands), shape.layout.sparse ? dense / 2 : dense,
                  shape.layout.sparse ? dense / 2 : 0};
  add_snippet_inputs(problem, spec.inputs, std::max<std::int64_t>(rows, spec.out_features), true);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const PackedShape shape{spec};
  Activations x{spec, inputs};
  const bool late_scales = spec.group_size == 0;
  if (is_rounded(spec) && !late_scales) {
    x.shape.for_each_group(std::span{x.values}, [&](std::span<double> group, std::size_t index) {
      for (double& value : group) value *= x.scales[index];
    });
  }
  const std::vector<double> weights = weights_of(spec, shape, inputs);
  const double roundings = is_integer(spec) ? 0 : spec.tensor_cores ? tensor_core_roundings(shape.inputs) : 8;
  std::vector<Expected> sums = multiply_rows(x.values, weights, shape.inputs, roundings);
  if (spec.activation == Activation::fp8 && spec.tensor_cores)
    allow_for_fp8_sums(spec, x.values, weights, sums);
  const std::vector<double>& scales = inputs.at("scales");
  for (std::size_t i = 0; late_scales && i < sums.size(); ++i) {
    if (is_rounded(spec))
      sums[i] = times(times(sums[i], 1), x.scales[i / shape.rows()]);  // the sum becomes an f32 first
    sums[i] = times(sums[i], scales[shape.place_of(static_cast<int>(i % shape.rows()), 0)]);
  }
  return finish_layer(std::move(sums), spec, inputs);
}

}  // namespace kjit::ops
