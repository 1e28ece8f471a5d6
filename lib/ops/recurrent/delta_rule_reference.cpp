#include <cmath>
#include <numeric>

#include "core/parallel.hpp"
#include "ops/recurrent/delta_rule.hpp"

namespace kjit::ops {

using Self = Definition<DeltaRuleSpec>;

namespace {

std::vector<double> normalized(const double* vector, int size, double length) {
  const double factor = length / std::sqrt(std::inner_product(vector, vector + size, vector, 0.0) + 1e-6);
  std::vector<double> result(vector, vector + size);
  for (double& element : result) element *= factor;
  return result;
}

void run_head(const DeltaRuleSpec& spec, const Inputs& inputs, const device::RecurrentSequence& sequence,
              std::size_t head, std::vector<Expected>& output, std::vector<Expected>& states) {
  const auto rows = static_cast<std::size_t>(spec.key_dim);
  const auto columns = static_cast<std::size_t>(spec.value_dim);
  // Of the largest length that a column of the state or a value has had. Errors fade as the state does.
  const double precision = sequence.kept <= device::most_single_steps ? 32 * f32_roundoff : 0x1p-14;
  const double query_length = 1 / std::sqrt(spec.key_dim);
  const auto start_of = [&](std::size_t slot) { return (slot * spec.value_heads + head) * rows * columns; };
  const std::size_t first = start_of(sequence.slot);
  std::vector<double> state(&inputs.at("state")[first], inputs.at("state").data() + first + rows * columns);
  std::vector<double> largest(columns);
  for (std::int64_t token = sequence.tokens.begin; token < sequence.tokens.end; ++token) {
    const std::size_t own = token * spec.value_heads + head;
    const std::size_t key_start = own / (spec.value_heads / spec.key_heads) * rows;
    const std::vector<double> key = normalized(&inputs.at("key")[key_start], spec.key_dim, 1);
    const std::vector<double> query = normalized(&inputs.at("query")[key_start], spec.key_dim, query_length);
    const double a = inputs.at("a")[own] + inputs.at("dt_bias")[head];
    const double decay =
        std::exp(-std::exp(inputs.at("a_log")[head]) * (a > 20 ? a : std::log1p(std::exp(a))));
    const double beta = sigmoid(inputs.at("b")[own]).value;
    for (std::size_t c = 0; c < columns; ++c) {
      double error = inputs.at("value")[own * columns + c];
      double squares = error * error;
      for (std::size_t r = 0; r < rows; ++r) {
        double& element = state[r * columns + c];
        squares += element * element;
        error -= key[r] * (element *= decay);
      }
      largest[c] = std::max(largest[c], std::sqrt(squares));
      Expected& result = output[own * columns + c] = {0, precision * largest[c] * query_length};
      for (std::size_t r = 0; r < rows; ++r)
        result.value += query[r] * (state[r * columns + c] += key[r] * beta * error);
    }
    const int slot = slot_after(inputs, sequence, token);
    for (std::size_t i = 0; slot >= 0 && i < state.size(); ++i)
      states[start_of(slot) + i] = {state[i], precision * largest[i % columns]};
  }
}

}  // namespace

std::vector<Sample<DeltaRuleSpec>> Self::samples() {
  return {{{DType::bf16, 16, 16, 128, 128}, {{"tokens", 1}}},
          {{DType::bf16, 2, 6, 48, 80}, {{"tokens", 5}}},
          {{DType::bf16, 2, 6, 48, 80}, {{"tokens", 161}}},
          {{DType::bf16, 2, 4, 32, 48}, {{"tokens", 100}, {"batch", 12}}},
          {{DType::bf16, 1, 2, 64, 16, {}, true}, {{"tokens", 100}, {"batch", 7}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  Problem problem{.aligned_only = true};
  const std::int64_t tokens =
      add_sequences(problem, sizes, with_options,
                    {"state", DType::f32, {spec.value_heads, spec.key_dim, spec.value_dim}, normal, true});
  const Dims keys{tokens, spec.key_heads, spec.key_dim};
  const Dims values{tokens, spec.value_heads, spec.value_dim};
  const Dims gates{tokens, spec.value_heads};
  // Keys overlap, as those of a model do, and the heads remember from one token to a thousand.
  const auto key = [](std::int64_t /*index*/, double noise) { return noise + 0.7; };
  const auto a_log = [](std::int64_t head, double noise) {
    return noise / 4 + 1 - 2.0 * static_cast<double>(head % 5);
  };
  const std::vector<Operand> others{{"query", spec.dtype, keys, activation},
                                    {"key", spec.dtype, keys, key},
                                    {"value", spec.dtype, values, activation},
                                    {"a", spec.dtype, gates, activation},
                                    {"b", spec.dtype, gates, activation},
                                    {"a_log", DType::f32, {spec.value_heads}, a_log},
                                    {"dt_bias", DType::f32, {spec.value_heads}, normal},
                                    {"output", spec.dtype, values}};
  problem.operands.insert(problem.operands.begin(), others.begin(), others.end());
  problem.work = {problem.work.bytes + bytes_of(others),
                  6.0 * spec.key_dim * static_cast<double>(values.elements())};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  std::vector<Expected> output(inputs.at("value").size(), unwritten);
  std::vector<Expected> states = unchanged(inputs.at("state"));
  const auto sequences = sequences_in(inputs, inputs.at("a").size() / spec.value_heads);
  parallel_for(sequences.size() * spec.value_heads, [&](std::size_t job) {
    run_head(spec, inputs, sequences[job / spec.value_heads], job % spec.value_heads, output, states);
  });
  return {{"output", std::move(output)}, {"state", std::move(states)}};
}

}  // namespace kjit::ops
