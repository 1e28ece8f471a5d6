#include <algorithm>
#include <cmath>

#include "ops/attention/merge_attention.hpp"

namespace kjit::ops {

using Self = Definition<MergeAttentionSpec>;

std::vector<Sample<MergeAttentionSpec>> Self::samples() {
  return {{{.heads = 32, .head_dim = 128}, {{"batch", 7}, {"parts", 2}}},
          {{.dtype = DType::f16, .heads = 3, .head_dim = 8}, {{"batch", 50}, {"parts", 1}}},
          {{.dtype = DType::f32, .heads = 5, .head_dim = 200}, {{"batch", 3}, {"parts", 11}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const std::int64_t count = sizes.at("parts");
  const Dims output{sizes.at("batch"), spec.heads, spec.head_dim};
  const auto is_empty = [with_options](std::int64_t row) { return with_options && row % 7 == 3; };
  const auto part = [is_empty, dim = spec.head_dim](std::int64_t index, double noise) {
    return is_empty(index / dim) ? NAN : noise;
  };
  const auto lse = [is_empty](std::int64_t index, double noise) {
    return is_empty(index) ? -HUGE_VAL : 100 + 3 * noise;
  };

  const double elements = static_cast<double>(output.elements()) * static_cast<double>(count + 1);
  Problem problem{.operands = {{"parts", spec.dtype, {count, output[0], spec.heads, spec.head_dim}, part},
                               {"part_lse", DType::f32, {count, output[0], spec.heads}, lse},
                               {"output", spec.dtype, output}},
                  .work = {elements * static_cast<double>(size_of(spec.dtype)), 2 * elements},
                  .aligned_only = true};
  if (with_options) problem.operands.push_back({"lse", DType::f32, {output[0], spec.heads}});
  problem.scalars["batch"] = static_cast<double>(output[0]);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<double>& parts = inputs.at("parts");
  const std::vector<double>& part_lse = inputs.at("part_lse");
  const std::size_t rows = static_cast<std::size_t>(inputs.at("batch")[0]) * spec.heads;
  std::vector<Expected> output(rows * spec.head_dim);
  std::vector<Expected> lse(rows);
  for (std::size_t row = 0; row < rows; ++row) {
    double total = 0;
    for (std::size_t part = row; part < part_lse.size(); part += rows) total += std::exp(part_lse[part]);
    // An lse is rounded once more, to become a power of two.
    const double slack = total == 0 ? 0 : (4 * std::abs(std::log(total)) + 16) * f32_roundoff;
    lse[row] = {std::log(total), slack};
    for (std::size_t part = row; part < part_lse.size(); part += rows) {
      for (int i = 0; i < spec.head_dim && std::isfinite(part_lse[part]); ++i) {
        const double term = std::exp(part_lse[part]) / total * parts[part * spec.head_dim + i];
        output[row * spec.head_dim + i].value += term;
        output[row * spec.head_dim + i].slack += std::abs(term) * slack;
      }
    }
  }
  return {{"output", std::move(output)}, {"lse", std::move(lse)}};
}

}  // namespace kjit::ops
