#include "ops/problem.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <numbers>
#include <numeric>

namespace kjit::ops {

double activation(std::int64_t index, double noise) { return index % 251 == 17 ? 30 * noise : noise; }

double norm_weight(std::int64_t /*index*/, double noise) { return 1 + noise / 2; }

double normal(std::int64_t /*index*/, double noise) { return noise; }

double cache_scale(std::int64_t /*index*/, double noise) { return std::exp(noise / 2); }

Operand::Generator listed(std::vector<std::int64_t> values) {
  return [values = std::move(values)](std::int64_t index, double /*noise*/) {
    return static_cast<double>(values[index]);
  };
}

std::int64_t batch_of(const Sizes& sizes) { return sizes.contains("batch") ? sizes.at("batch") : 0; }

Numbers lengths_for(std::int64_t batch, std::int64_t most, bool ragged, bool with_empty) {
  Numbers lengths(static_cast<std::size_t>(batch), most);
  for (std::int64_t i = 1; ragged && most > 0 && i < batch; ++i)
    lengths[i] = std::llround(std::pow(most, 1 - static_cast<double>(i) / static_cast<double>(batch - 1)));
  if (with_empty && batch > 2) lengths[batch / 2] = 0;
  return lengths;
}

Numbers offsets_for(const Numbers& lengths) {
  Numbers offsets{0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
  return offsets;
}

double bytes_of(const std::vector<Operand>& operands) {
  double bytes = 0;
  for (const Operand& operand : operands) {
    bytes += static_cast<double>(operand.shape.elements()) * static_cast<double>(size_of(operand.dtype)) *
             (operand.updated ? 2 : 1);
  }
  return bytes;
}

std::vector<Expected> unchanged(const std::vector<double>& values) {
  std::vector<Expected> same;
  same.reserve(values.size());
  for (const double value : values) same.push_back({value});
  return same;
}

Expected plus(Expected sum, double term) {
  return {sum.value + term, sum.slack + std::abs(sum.value + term) * f32_roundoff};
}

Expected times(Expected product, double factor) {
  return {product.value * factor,
          std::abs(factor) * (product.slack + std::abs(product.value) * f32_roundoff)};
}

Expected sigmoid(double value) {
  constexpr double flushed = 0x1p-120;  // a fast division gives zero below about this
  const double result = 1 / (1 + std::exp(-value));
  return {result, result * (12 + 2 * std::abs(value)) * f32_roundoff + flushed};
}

Expected silu(Expected sum) {
  constexpr double steepest = 1.1;
  const auto [share, slack] = sigmoid(sum.value);
  return {sum.value * share, steepest * sum.slack + std::abs(sum.value) * slack};
}

Expected gelu_tanh(Expected sum) {
  constexpr double steepest = 1.13;
  const double x = sum.value;
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  // (1 + tanh t) / 2 is sigmoid(2t), and t has had four roundings of its own.
  const auto [share, slack] = sigmoid(2 * inner);
  return {x * share, steepest * sum.slack +
                         std::abs(x) * (slack + 8 * std::abs(inner) * share * (1 - share) * f32_roundoff)};
}

double round_to(DType dtype, double value) {
  switch (dtype) {
    case DType::bf16:
      return static_cast<float>(bf16{value});
    case DType::f16:
      return static_cast<float>(f16{value});
    case DType::e4m3:
      return static_cast<float>(e4m3{value});
    case DType::f32:
      return static_cast<float>(value);
    case DType::f64:
      return value;
    default:
      return std::nearbyint(value);
  }
}

double half_ulp(DType dtype, double magnitude) {
  constexpr std::uint64_t exponent_bits = 0x7ffULL << 52U;
  const auto binade = std::bit_cast<double>(std::bit_cast<std::uint64_t>(magnitude) & exponent_bits);
  switch (dtype) {
    case DType::bf16:
      return std::max(binade, 0x1p-126) * 0x1p-8;
    case DType::f16:
      return std::max(binade, 0x1p-14) * 0x1p-11;
    case DType::e4m3:
      return std::max(binade, 0x1p-6) * 0x1p-4;
    case DType::f32:
      return std::max(binade, 0x1p-126) * f32_roundoff;
    case DType::f64:
      return binade * 0x1p-53;
    default:
      return 0;
  }
}

}  // namespace kjit::ops
