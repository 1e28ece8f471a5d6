#include <bit>
#include <cmath>

#include "ops/matrix/dot.hpp"
#include "ops/matrix/epilogue_reference.hpp"
#include "ops/matrix/linear.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<LinearSpec>;
using device::Bf12;

/// Weights of up to a half. As in a real model, one unit in seven has exceptions: here one to four.
Operand::Generator random_bf12_words(int inputs) {
  return [units = inputs / Bf12::inputs](std::int64_t index, double noise) -> double {
    const auto bits = static_cast<unsigned>(std::bit_cast<std::uint64_t>(noise) * 0x9e3779b97f4a7c15 >> 32);
    if (index % (Bf12::strip_bytes(units) / 4) < std::int64_t{units} * Bf12::words)
      return static_cast<int>(bits);
    const std::int64_t in_header = index % Bf12::most_exceptions;
    const bool is_used = in_header < Bf12::most_exceptions - index / Bf12::most_exceptions % 29;
    return (is_used ? (bits & 0x3ff80) | 0x10 : 0) | (in_header == 0 ? 55 << 24 : 0);
  };
}

std::vector<double> weights_of_bf12(const std::vector<double>& words, int inputs) {
  const int units = inputs / Bf12::inputs;
  const std::size_t strip_words = Bf12::strip_bytes(units) / 4;
  std::vector<double> weights(words.size() / strip_words * Bf12::rows * inputs);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto row = static_cast<int>(i / inputs % Bf12::rows);
    const auto input = static_cast<int>(i % Bf12::inputs);
    const auto unit = static_cast<int>(i % inputs / Bf12::inputs);
    const double* strip = &words[i / inputs / Bf12::rows * strip_words];
    const auto word = [&](int place) {
      return static_cast<unsigned>(static_cast<int>(strip[unit * Bf12::words + place]));
    };
    const int header = (units - unit) * Bf12::words + unit * Bf12::most_exceptions;
    const int lane = row % 8 * 4 + input % 8 / 2;
    const int quartet = input / 16 * 2 + row / 8;
    unsigned high = Bf12::high_bytes(word(2 * Bf12::plane_words + 4 * lane + quartet / 2), quartet % 2,
                                     Bf12::base_of(word(header)));
    for (int place = header; place < header + Bf12::most_exceptions; ++place) {
      const Bf12::Exception exception{word(place)};
      if (exception.lane() == lane && exception.quartet() == quartet) high ^= exception.flips();
    }
    const unsigned low = word(quartet / 4 * Bf12::plane_words + 4 * lane + quartet % 4);
    const int shift = input / 8 % 2 * 16 + input % 2 * 8;
    weights[i] = std::bit_cast<float>(high >> shift << 24 | (low >> shift & 0xff) << 16);
  }
  return weights;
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
       {{"rows", 40}}},
      {{.in_features = 136,
        .out_features = 200,
        .bias = true,
        .residual = true,
        .inputs = {{"share", bf16}, {"shift", f32}},
        .epilogue = "gelu(value - shift[column]) * share[row]"},
       {{"rows", 300}}},
      {{.in_features = 576, .out_features = 112, .residual = true, .swiglu = true, .bf12 = true},
       {{"rows", 21}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const std::int64_t rows = sizes.at("rows");
  const int weight_rows = spec.out_features * (is_gated(spec) ? 2 : 1);
  const auto weight = [scale = 1 / std::sqrt(spec.in_features)](std::int64_t /*index*/, double noise) {
    return scale * noise;
  };
  Problem problem{.operands = {{"x", spec.dtype, {rows, spec.in_features}, activation},
                               {"weight", spec.dtype, {weight_rows, spec.in_features}, weight}},
                  .aligned_only = true};
  if (spec.bf12)
    problem.operands[1] = {"weight", DType::i32, bf12_shape(weight_rows, spec.in_features),
                           random_bf12_words(spec.in_features)};
  add_epilogue_operands(problem, spec, rows);
  problem.work = {bytes_of(problem.operands),
                  2.0 * static_cast<double>(rows) * weight_rows * spec.in_features};
  add_snippet_inputs(problem, spec.inputs, std::max<std::int64_t>(rows, spec.out_features), true);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<double>& weight = inputs.at("weight");
  return finish_layer(
      multiply_rows(inputs.at("x"), spec.bf12 ? weights_of_bf12(weight, spec.in_features) : weight,
                    spec.in_features, tensor_core_roundings(spec.in_features)),
      spec, inputs);
}

}  // namespace kjit::ops
