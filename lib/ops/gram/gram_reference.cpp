#include <cmath>

#include "ops/gram/gram.hpp"
#include "ops/matrix/dot.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<GramSpec>;

}  // namespace

std::vector<Sample<GramSpec>> Self::samples() {
  using enum DType;
  return {{{.columns = 2176}, {{"rows", 200}}},
          {{.dtype = f16, .columns = 65}, {{"rows", 4500}}},
          {{.dtype = f32, .columns = 391}, {{"rows", 777}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const std::int64_t rows = sizes.at("rows");
  const std::int64_t elements = packed_elements(spec.columns);
  Problem problem{{{"x", spec.dtype, {rows, spec.columns}, activation},
                   {"packed", DType::f32, {elements}, normal, true}}};
  problem.work = {bytes_of(problem.operands),
                  2.0 * static_cast<double>(rows) * static_cast<double>(elements)};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<double>& x = inputs.at("x");
  const std::vector<double>& before = inputs.at("packed");
  const auto columns = static_cast<std::size_t>(spec.columns);
  const std::size_t rows = x.size() / columns;
  const std::size_t depth = std::max<std::size_t>(rows, 1);
  std::vector<double> transposed(columns * depth);
  for (std::size_t i = 0; i < x.size(); ++i) transposed[i % columns * depth + i / columns] = x[i];

  // A run in the tensor core is at most 16 instructions that each truncate their sum. On the diagonal, where
  // the terms' own losses add up too, it is 4. f32's split costs 12 more. The runs' sums are added with
  // ordinary rounding.
  const double roundings =
      32 + (spec.dtype == DType::f32 ? 12 : 0) + std::sqrt(static_cast<double>(rows) / 64);
  const std::vector<Expected> full = multiply_rows(transposed, transposed, depth, roundings);
  Outputs outputs;
  std::vector<Expected>& packed = outputs["packed"];
  for (std::size_t row = 0; row < columns; ++row) {
    for (std::size_t column = row; column < columns; ++column) {
      const auto [sum, slack] = full[row * columns + column];
      const double old = before[packed.size()];
      // Each slab of 512 rows or more rounds once.
      packed.push_back({old + sum, slack + std::abs(old) * static_cast<double>(rows) / 512 * f32_roundoff});
    }
  }
  return outputs;
}

}  // namespace kjit::ops
