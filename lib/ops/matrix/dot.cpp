#include "ops/matrix/dot.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/math.hpp"
#include "core/parallel.hpp"

namespace kjit::ops {
namespace {

Expected dot(const double* a, const double* b, std::size_t depth) {
  constexpr std::size_t lanes = 4;  // independent sums, which the compiler may keep in vectors
  std::array<double, lanes> sums{};
  std::array<double, lanes> magnitudes{};
  const auto add = [&](std::size_t lane, double term) {
    sums[lane] += term;
    magnitudes[lane] += std::abs(term);
  };
  std::size_t i = 0;
  for (; i + lanes <= depth; i += lanes) {
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < lanes; ++lane) add(lane, a[i + lane] * b[i + lane]);
  }
  for (; i < depth; ++i) add(0, a[i] * b[i]);
  return {sums[0] + sums[1] + sums[2] + sums[3],
          magnitudes[0] + magnitudes[1] + magnitudes[2] + magnitudes[3]};
}

}  // namespace

std::vector<Expected> multiply_rows(std::span<const double> a, std::span<const double> b, std::size_t depth,
                                    double roundings) {
  constexpr std::size_t batch = 8;  // rows of b, which stay in cache while a goes by
  const std::size_t rows = a.size() / depth;
  const std::size_t columns = b.size() / depth;
  std::vector<Expected> product(rows * columns);
  parallel_for(ceil_div(columns, batch), [&](std::size_t part) {
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t column = part * batch; column < std::min((part + 1) * batch, columns); ++column) {
        const auto [sum, magnitude] = dot(&a[row * depth], &b[column * depth], depth);
        product[row * columns + column] = {sum, magnitude * roundings * f32_roundoff};
      }
    }
  });
  return product;
}

double tensor_core_roundings(int depth) {
  // Each instruction adds 16 terms and truncates, which costs up to two roundings, of a partial sum whose
  // mixed signs keep it near the magnitudes' sum over the root of the depth. The rest is for short sums.
  return 16 + std::sqrt(depth) / 2;
}

}  // namespace kjit::ops
