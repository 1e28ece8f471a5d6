#include <cmath>

#include "core/parallel.hpp"
#include "ops/recurrent/mamba2.hpp"

namespace kjit::ops {

using Self = Definition<Mamba2Spec>;

namespace {

/// Beside each sum goes that of its terms' magnitudes, which its error is a share of.
void run_head(const Mamba2Spec& spec, const Inputs& inputs, const device::RecurrentSequence& sequence,
              std::size_t head, std::vector<Expected>& y, std::vector<Expected>& states) {
  const auto rows = static_cast<std::size_t>(spec.head_dim);
  const auto columns = static_cast<std::size_t>(spec.state_dim);
  const double precision = sequence.kept <= device::most_single_steps ? 64 * f32_roundoff : 0x1p-14;
  const auto start_of = [&](std::size_t slot) { return (slot * spec.heads + head) * rows * columns; };
  std::vector<Expected> state;
  for (const double value : std::span{inputs.at("state")}.subspan(start_of(sequence.slot), rows * columns))
    state.push_back({value, precision * std::abs(value)});
  for (std::int64_t token = sequence.tokens.begin; token < sequence.tokens.end; ++token) {
    const std::size_t own = token * spec.heads + head;
    const std::size_t group = own / (spec.heads / spec.groups) * columns;
    const double* b = &inputs.at("b")[group];
    const double* c = &inputs.at("c")[group];
    const double dt = inputs.at("dt")[own] + inputs.at("dt_bias")[head];
    const double time = dt > 20 ? dt : std::log1p(std::exp(dt));
    const double decay = std::exp(-std::exp(inputs.at("a_log")[head]) * time);
    for (std::size_t r = 0; r < rows; ++r) {
      const double x = inputs.at("x")[own * rows + r];
      const double skipped = inputs.at("d")[head] * x;
      Expected& sum = y[own * rows + r] = {skipped, precision * std::abs(skipped)};
      for (std::size_t i = 0; i < columns; ++i) {
        Expected& element = state[r * columns + i];
        element = {decay * element.value + time * x * b[i],
                   decay * element.slack + precision * std::abs(time * x * b[i])};
        sum = {sum.value + element.value * c[i], sum.slack + element.slack * std::abs(c[i])};
      }
    }
    if (const int slot = slot_after(inputs, sequence, token); slot >= 0)
      std::ranges::copy(state, &states[start_of(slot)]);
  }
}

}  // namespace

std::vector<Sample<Mamba2Spec>> Self::samples() {
  return {{{DType::bf16, 16, 2, 64, 128}, {{"tokens", 1}}},
          {{DType::bf16, 16, 2, 64, 128}, {{"tokens", 161}}},
          {{DType::bf16, 6, 3, 80, 144}, {{"tokens", 100}, {"batch", 12}}},
          {{DType::bf16, 5, 1, 32, 16, {}, true}, {{"tokens", 100}, {"batch", 7}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  Problem problem{.aligned_only = true};
  const std::int64_t tokens =
      add_sequences(problem, sizes, with_options,
                    {"state", DType::f32, {spec.heads, spec.head_dim, spec.state_dim}, normal, true});
  const Dims heads{tokens, spec.heads, spec.head_dim};
  const Dims groups{tokens, spec.groups, spec.state_dim};
  // The heads remember from one token to a thousand.
  const auto a_log = [](std::int64_t head, double noise) {
    return noise / 4 + 0.5 - 2.0 * static_cast<double>(head % 5);
  };
  const std::vector<Operand> others{
      {"x", spec.dtype, heads, activation},       {"b", spec.dtype, groups, activation},
      {"c", spec.dtype, groups, activation},      {"dt", spec.dtype, {tokens, spec.heads}, normal},
      {"a_log", DType::f32, {spec.heads}, a_log}, {"dt_bias", DType::f32, {spec.heads}, normal},
      {"d", DType::f32, {spec.heads}, normal},    {"y", spec.dtype, heads}};
  problem.operands.insert(problem.operands.begin(), others.begin(), others.end());
  problem.work = {problem.work.bytes + bytes_of(others),
                  5.0 * spec.state_dim * static_cast<double>(heads.elements())};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  std::vector<Expected> y(inputs.at("x").size(), unwritten);
  std::vector<Expected> states = unchanged(inputs.at("state"));
  const auto sequences = sequences_in(inputs, inputs.at("dt").size() / spec.heads);
  parallel_for(sequences.size() * spec.heads, [&](std::size_t job) {
    run_head(spec, inputs, sequences[job / spec.heads], job % spec.heads, y, states);
  });
  return {{"y", std::move(y)}, {"state", std::move(states)}};
}

}  // namespace kjit::ops
