#include <cmath>

#include "core/parallel.hpp"
#include "ops/norm/rms_norm.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<RmsNormSpec>;

// Half of the sum's 23 roundings at the widest row, 4 for the root, and 4 for the mean and the products.
constexpr double relative_slack = 20 * f32_roundoff;

}  // namespace

void normalize_row(std::span<const double> x, const double* weight, NormWeight kind, double epsilon,
                   Expected* y) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  const double scale = 1 / std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double gain = kind == NormWeight::none ? 1 : weight[i] + (kind == NormWeight::one_plus ? 1 : 0);
    const double value = x[i] * scale * gain;
    y[i] = {value, std::abs(value) * relative_slack};
  }
}

std::vector<Sample<RmsNormSpec>> Self::samples() {
  using enum DType;
  return {{{.hidden = 4096}, {{"rows", 300}}},
          {{.dtype = f16, .hidden = 3584, .weight = NormWeight::one_plus, .residual = true}, {{"rows", 33}}},
          {{.dtype = f32, .hidden = 1001, .epsilon = 1e-5, .weight = NormWeight::none}, {{"rows", 19}}},
          {{.hidden = 128}, {{"rows", 1001}}},
          {{.dtype = f16, .hidden = 1}, {{"rows", 130}}},
          {{.hidden = 77, .residual = true}, {{"rows", 1}}},
          {{.dtype = f32, .hidden = 32768, .residual = true}, {{"rows", 3}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const Dims shape{sizes.at("rows"), spec.hidden};
  Problem problem{{{"x", spec.dtype, shape, activation}, {"y", spec.dtype, shape}}};
  if (spec.residual) {
    problem.operands.push_back({"residual", spec.dtype, shape, activation});
    problem.operands.push_back({"sum", spec.dtype, shape});
  }
  const auto elements = static_cast<double>(shape.elements());
  problem.work = {elements * static_cast<double>(problem.operands.size() * size_of(spec.dtype)),
                  4 * elements};
  if (spec.weight != NormWeight::none)
    problem.operands.push_back({"weight", spec.dtype, {spec.hidden}, norm_weight});
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  Outputs outputs;
  std::vector<double> x = inputs.at("x");
  if (spec.residual) {
    const std::vector<double>& residual = inputs.at("residual");
    std::vector<Expected>& sum = outputs["sum"];
    for (std::size_t i = 0; i < x.size(); ++i) {
      x[i] = round_to(spec.dtype, round_to(DType::f32, x[i] + residual[i]));
      sum.push_back({x[i], 0});
    }
  }
  const double* weight = spec.weight == NormWeight::none ? nullptr : inputs.at("weight").data();
  const auto width = static_cast<std::size_t>(spec.hidden);
  std::vector<Expected>& y = outputs["y"];
  y.resize(x.size());
  parallel_for(x.size() / width, [&](std::size_t row) {
    normalize_row({&x[row * width], width}, weight, spec.weight, spec.epsilon, &y[row * width]);
  });
  return outputs;
}

}  // namespace kjit::ops
