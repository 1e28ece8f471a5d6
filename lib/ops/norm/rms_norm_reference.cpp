#include <algorithm>
#include <cmath>

#include "core/parallel.hpp"
#include "ops/norm/rms_norm.hpp"
#include "ops/quant/rounded_rows.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<RmsNormSpec>;

// Half of the sum's 23 roundings at the widest row, 4 for the root, and 4 for the mean and the products.
constexpr double relative_slack = 20 * f32_roundoff;

double gain_of(const double* weight, NormWeight kind, std::size_t index) {
  return kind == NormWeight::none ? 1 : weight[index] + (kind == NormWeight::one_plus ? 1 : 0);
}

/// Its slack is 0 unless x lies so near the middle of two values that it may round to either.
Expected rounded_sum(DType dtype, Expected x, double residual) {
  const auto sum = [&](double term) {
    return round_to(dtype, round_to(DType::f32, round_to(dtype, term) + residual));
  };
  return {sum(x.value), sum(x.value + x.slack) - sum(x.value - x.slack)};
}

void normalize_uncertain(std::span<const Expected> x, const double* weight, const RmsNormSpec& spec,
                         Expected* y) {
  std::vector<double> values;
  double squares = spec.epsilon * static_cast<double>(x.size());
  double squares_slack = 0;
  for (const auto& [value, slack] : x) {
    values.push_back(value);
    squares += value * value;
    squares_slack += slack * (2 * std::abs(value) + slack);
  }
  normalize_row(values, weight, spec.weight, spec.epsilon, y);
  if (squares_slack == 0) return;
  const double scale = std::sqrt(static_cast<double>(x.size()) / squares);
  for (std::size_t i = 0; i < x.size(); ++i)
    y[i].slack += std::abs(y[i].value) * squares_slack / squares +
                  x[i].slack * scale * std::abs(gain_of(weight, spec.weight, i));
}

/// Turns y into FP8's numbers, and gives their scales. Each y has first been rounded to the spec's dtype.
std::vector<Expected> scale_for_fp8(const RmsNormSpec& spec, std::span<Expected> y) {
  const RoundedRows shape{std::ssize(y) / spec.hidden, spec.hidden, spec.group_size};
  std::vector<Expected> scales(shape.scales().elements(), unwritten);
  shape.for_each_group(y, [&](std::span<Expected> group, std::size_t index) {
    Expected largest;
    for (auto& [value, slack] : group) {
      slack += half_ulp(spec.dtype, std::abs(value) + slack);
      largest = {std::max(largest.value, std::abs(value)), std::max(largest.slack, slack)};
    }
    const auto [scale, doubt] = scales[index] = times(largest, 1 / largest_e4m3);
    for (auto& [value, slack] : group) {
      slack = (slack + std::abs(value) * (doubt / scale + 2 * f32_roundoff)) / (scale - doubt);
      value /= scale;
    }
  });
  return scales;
}

}  // namespace

void normalize_row(std::span<const double> x, const double* weight, NormWeight kind, double epsilon,
                   Expected* y) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  const double scale = 1 / std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double value = x[i] * scale * gain_of(weight, kind, i);
    y[i] = {value, std::abs(value) * relative_slack};
  }
}

std::vector<Sample<RmsNormSpec>> Self::samples() {
  using enum DType;
  return {
      {{.hidden = 4096}, {{"rows", 300}}},
      {{.dtype = f16, .hidden = 3584, .weight = NormWeight::one_plus, .residual = true}, {{"rows", 33}}},
      {{.dtype = f32, .hidden = 1001, .epsilon = 1e-5, .weight = NormWeight::none}, {{"rows", 19}}},
      {{.hidden = 128}, {{"rows", 1001}}},
      {{.dtype = f16, .hidden = 1}, {{"rows", 130}}},
      {{.hidden = 77, .residual = true}, {{"rows", 1}}},
      {{.dtype = f32, .hidden = 32768, .residual = true}, {{"rows", 3}}},
      {{.hidden = 1152,
        .weight = NormWeight::one_plus,
        .residual = true,
        .post_norm = true,
        .scaled_sum = true},
       {{"rows", 21}}},
      {{.dtype = f32, .hidden = 77, .weight = NormWeight::none, .residual = true, .post_norm = true},
       {{"rows", 5}}},
      {{.hidden = 4096, .fp8 = true}, {{"rows", 7}}},
      {{.dtype = f16, .hidden = 96, .residual = true, .fp8 = true}, {{"rows", 70}}},
      {{.hidden = 1056, .residual = true, .post_norm = true, .fp8 = true, .group_size = 128}, {{"rows", 9}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const Dims shape{sizes.at("rows"), spec.hidden};
  Problem problem{{{"x", spec.dtype, shape, activation}, {"y", spec.fp8 ? DType::e4m3 : spec.dtype, shape}}};
  if (spec.residual) {
    problem.operands.push_back({"residual", spec.dtype, shape, activation});
    problem.operands.push_back({"sum", spec.dtype, shape});
  }
  const auto elements = static_cast<double>(shape.elements());
  problem.work = {elements * static_cast<double>(problem.operands.size() * size_of(spec.dtype)),
                  4 * elements};
  if (spec.fp8) {
    problem.work.bytes -= elements;
    problem.aligned_only = true;
    problem.operands.push_back(
        {"scales", DType::f32, RoundedRows{shape[0], spec.hidden, spec.group_size}.scales()});
  }
  if (spec.weight != NormWeight::none)
    problem.operands.push_back({"weight", spec.dtype, {spec.hidden}, norm_weight});
  if (spec.scaled_sum) problem.operands.push_back({"sum_scale", DType::f32, {1}, cache_scale});
  if (spec.weight != NormWeight::none && spec.post_norm)
    problem.operands.push_back({"post_weight", spec.dtype, {spec.hidden}, norm_weight});
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const auto width = static_cast<std::size_t>(spec.hidden);
  const auto weight = [&](const char* name) {
    return inputs.contains(name) ? inputs.at(name).data() : nullptr;
  };
  std::vector<Expected> sums = unchanged(inputs.at("x"));
  std::vector<Expected> y(sums.size());
  parallel_for(sums.size() / width, [&](std::size_t row) {
    const std::span sum{&sums[row * width], width};
    if (spec.post_norm)
      normalize_row({&inputs.at("x")[row * width], width}, weight("post_weight"), spec.weight, spec.epsilon,
                    sum.data());
    for (std::size_t i = 0; spec.residual && i < width; ++i)
      sum[i] = rounded_sum(spec.dtype, sum[i], inputs.at("residual")[row * width + i]);
    for (std::size_t i = 0; spec.scaled_sum && i < width; ++i)
      sum[i] = rounded_sum(spec.dtype, times(sum[i], inputs.at("sum_scale")[0]), 0);
    normalize_uncertain(sum, weight("weight"), spec, &y[row * width]);
  });
  std::vector<Expected> scales = spec.fp8 ? scale_for_fp8(spec, y) : std::vector<Expected>{};
  return {{"y", std::move(y)}, {"sum", std::move(sums)}, {"scales", std::move(scales)}};
}

}  // namespace kjit::ops
