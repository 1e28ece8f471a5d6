#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "ops/experts/experts.hpp"
#include "ops/matrix/dot.hpp"
#include "ops/matrix/linear.hpp"
#include "ops/snippet_reference.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<ExpertsSpec>;

constexpr std::array<std::pair<const char*, const char*>, 4> arrays{
    {{"weight", ""}, {"scales", "_scales"}, {"zeros", "_zeros"}, {"bias", "_bias"}}};

/// Each token's are different ones. If `skewed`, they favour the first experts, and a few are out of range.
Numbers picks_for(const ExpertsSpec& spec, std::int64_t tokens, bool skewed) {
  std::mt19937 engine{1};
  Numbers order(spec.experts);
  Numbers picks;
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::iota(order.begin(), order.end(), 0);
    for (int k = 0; k < spec.top_k; ++k) {
      const unsigned reach = 1 + (spec.experts - k - 1) / (skewed ? 1U << engine() % 8 : 1);
      std::swap(order[k], order[k + engine() % reach]);
      picks.push_back(skewed && engine() % 16 == 0 ? std::array{-1, spec.experts, 1 << 30}.at(engine() % 3)
                                                   : order[k]);
    }
  }
  return picks;
}

/// What a layer's own op takes for one expert.
Inputs inputs_of(const ExpertLayer& layer, const Inputs& all, int expert, std::vector<double> x) {
  Inputs own{{"x", std::move(x)}};
  for (const auto& [name, ending] : arrays) {
    const auto stack = all.find(layer.name + ending);
    if (stack == all.end()) continue;
    const std::size_t size = stack->second.size() / layer.experts;
    own[name].assign(&stack->second[expert * size], &stack->second[expert * size] + size);
  }
  return own;
}

/// With its rounding. The slack is what that may come to, and is none if the rounding is certain.
std::vector<Expected> apply(const ExpertLayer& layer, const Inputs& inputs,
                            const std::vector<double>& more_slack) {
  std::vector<Expected> y = (layer.packed ? Definition<QuantLinearSpec>::reference(*layer.packed, inputs)
                                          : Definition<LinearSpec>::reference(layer.plain, inputs))["y"];
  for (std::size_t i = 0; i < y.size(); ++i) {
    const auto rounded = [&](double change) { return round_to(layer.plain.dtype, y[i].value + change); };
    const double slack = y[i].slack + (more_slack.empty() ? 0 : more_slack[i]);
    y[i] = {rounded(0), std::max(rounded(slack) - rounded(0), rounded(0) - rounded(-slack))};
  }
  return y;
}

/// What the doubt in its inputs does to a layer's outputs. If it rounds them again, any may move by a step.
/// Those are many and of mixed signs, so they add as squares.
std::vector<double> carried_slack(const ExpertLayer& layer, const Inputs& inputs,
                                  const std::vector<Expected>& x) {
  const std::size_t width = layer.plain.in_features;
  const Activation activation = layer.packed ? layer.packed->activation : Activation::floating;
  const bool again = activation != Activation::floating;
  std::vector<double> doubts;
  for (auto row = x.begin(); row != x.end(); row += static_cast<std::ptrdiff_t>(width)) {
    double largest = 0;
    for (const Expected& each : std::span{row, width}) largest = std::max(largest, std::abs(each.value));
    for (const auto& [value, slack] : std::span{row, width}) {
      const double step = activation == Activation::fp8 ? std::abs(value) / 8 + largest * 0x1p-17
                                                        : largest / largest_activation(activation);
      doubts.push_back(again ? std::pow(slack + step, 2) : slack);
    }
  }
  std::vector<double> weights = layer.packed ? scaled_weights(*layer.packed, inputs) : inputs.at("weight");
  for (double& weight : weights) weight = again ? weight * weight : std::abs(weight);
  std::vector<double> slack;
  for (const Expected& sum : multiply_rows(doubts, weights, width, 0))
    slack.push_back(again ? 3 * std::sqrt(sum.value) : sum.value);
  return slack;
}

/// A row for each pick.
std::vector<Expected> outputs_of(const ExpertsSpec& spec, const Inputs& inputs) {
  const ExpertLayer gate_up{spec, true};
  const ExpertLayer down{spec, false};
  const std::vector<double>& chosen = inputs.at("chosen");
  const std::size_t hidden = spec.hidden;
  std::vector<Expected> outputs(chosen.size() * hidden);
  for (int expert = 0; expert < spec.experts; ++expert) {
    std::vector<std::size_t> picks;
    std::vector<double> x;
    for (std::size_t pick = 0; pick < chosen.size(); ++pick) {
      if (chosen[pick] != expert) continue;
      picks.push_back(pick);
      std::copy_n(&inputs.at("x")[pick / spec.top_k * hidden], hidden, std::back_inserter(x));
    }
    if (picks.empty()) continue;
    Inputs first = inputs_of(gate_up, inputs, expert, std::move(x));
    first.run_snippet = [&](std::string_view /*epilogue*/, std::span<const double> given, int each) {
      std::vector<double> arguments{given.begin(), given.end()};
      for (std::size_t i = 0; i < arguments.size(); i += each) {
        const std::size_t token = picks[static_cast<std::size_t>(given[i + 2])] / spec.top_k;
        arguments[i + 2] = static_cast<double>(token);
        arguments[i + 4] = expert;
      }
      return inputs.run_snippet("Gate", arguments, each);
    };
    const std::vector<Expected> inner = apply(gate_up, first, {});
    std::vector<double> values(inner.size());
    std::ranges::transform(inner, values.begin(), &Expected::value);
    const Inputs own = inputs_of(down, inputs, expert, std::move(values));
    const std::vector<Expected> y = apply(down, own, carried_slack(down, own, inner));
    for (std::size_t i = 0; i < picks.size(); ++i)
      std::copy_n(&y[i * hidden], hidden, &outputs[picks[i] * hidden]);
  }
  return outputs;
}

}  // namespace

std::vector<Sample<ExpertsSpec>> Self::samples() {
  using enum DType;
  using enum Sparsity;
  return {{{bf16, 16, 4, 256, 128}, {{"tokens", 1}}},
          {{f16, 5, 2, 136, 72, true}, {{"tokens", 300}}},
          {{bf16, 12, 3, 256, 160, false, 4, none, 32, Activation::floating, true}, {{"tokens", 30}}},
          {{bf16, 4, 2, 288, 160, false, 8, none, 128, Activation::fp8, false, true}, {{"tokens", 90}}},
          {{f16, 4, 2, 128, 96, false, 8, none, 0, Activation::fp8, false, true}, {{"tokens", 40}}},
          {{.experts = 6,
            .top_k = 2,
            .hidden = 64,
            .intermediate = 72,
            .inputs = {{"shift", f32}},
            .epilogue = "silu(gate + shift(expert, column)) * (up + shift[row])"},
           {{"tokens", 30}}},
          {{.experts = 5,
            .top_k = 2,
            .hidden = 160,
            .intermediate = 96,
            .bits = 4,
            .group_size = 32,
            .fp4 = true,
            .bias = true},
           {{"tokens", 45}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const std::int64_t tokens = sizes.at("tokens");
  const Dims rows{tokens, spec.hidden};
  const Numbers picks = picks_for(spec, tokens, with_options);
  Problem problem{
      .operands = {{"x", spec.dtype, rows, normal},
                   {"chosen", with_options ? DType::i64 : DType::i32, {tokens, spec.top_k}, listed(picks)},
                   {"weights", DType::f32, {tokens, spec.top_k}, cache_scale},
                   {"y", spec.dtype, rows}},
      .aligned_only = true};
  if (with_options) {
    problem.operands.push_back({"residual", spec.dtype, rows, normal});
    problem.operands.push_back({"shared", spec.dtype, rows, normal});
    if (tokens % 2 == 0) problem.operands.push_back({"shared_gate", DType::f32, {tokens}, normal});
  }
  problem.work = {bytes_of(problem.operands), (spec.gated ? 6.0 : 4.0) * static_cast<double>(picks.size()) *
                                                  spec.hidden * spec.intermediate};

  const auto used = static_cast<double>(std::set(picks.begin(), picks.end()).size());
  for (const ExpertLayer& layer : {ExpertLayer{spec, true}, ExpertLayer{spec, false}}) {
    const Sizes one{{"rows", 1}};
    const Problem own = layer.packed ? Definition<QuantLinearSpec>::problem(*layer.packed, one, false)
                                     : Definition<LinearSpec>::problem(layer.plain, one, false);
    for (const auto& [name, ending] : arrays) {
      const auto array = std::ranges::find(own.operands, name, &Operand::name);
      if (array == own.operands.end()) continue;
      const Dims shape =
          array->shape.rank() == 1 ? Dims{spec.experts, array->shape[0]} : layer.stacked(array->shape);
      problem.operands.push_back({layer.name + ending, array->dtype, shape, array->generate, false, true});
      problem.work.bytes += used * bytes_of({*array});
    }
  }
  add_snippet_inputs(problem, spec.inputs, std::max<std::int64_t>(tokens, spec.intermediate), true);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<Expected> outputs = outputs_of(spec, inputs);
  const std::size_t hidden = spec.hidden;
  std::vector<Expected> y(inputs.at("x").size());
  for (std::size_t i = 0; i < y.size(); ++i) {
    const auto add = [&](Expected term, double factor) {
      y[i] = plus({y[i].value, y[i].slack + std::abs(factor) * term.slack}, term.value * factor);
    };
    const std::size_t token = i / hidden;
    for (std::size_t pick = token * spec.top_k; pick < (token + 1) * spec.top_k; ++pick)
      add(outputs[pick * hidden + i % hidden], inputs.at("weights")[pick]);
    if (inputs.contains("shared"))
      add(inputs.contains("shared_gate") ? sigmoid(inputs.at("shared_gate")[token]) : Expected{1},
          inputs.at("shared")[i]);
    if (inputs.contains("residual")) add({1}, inputs.at("residual")[i]);
  }
  return {{"y", std::move(y)}};
}

}  // namespace kjit::ops
