#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "ops/experts/route_experts.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<RouteExpertsSpec>;

/// Their indices. Of equals, the first comes first, and NaN before all.
std::vector<int> best_first(const std::vector<double>& scores) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](int index) { return std::isnan(scores[index]) ? HUGE_VAL : scores[index]; });
  return order;
}

std::vector<double> shares_of(const RouteExpertsSpec& spec, std::span<const double> logits) {
  const double highest = std::ranges::max(logits);
  std::vector<double> shares;
  for (const double logit : logits)
    shares.push_back(spec.sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit - highest));
  const double total = spec.sigmoid ? 1 : std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share /= total;
  return shares;
}

void keep_best_groups(const RouteExpertsSpec& spec, std::vector<double>& scores) {
  const int size = spec.experts / spec.groups;
  std::vector<double> of_groups;
  for (auto first = scores.begin(); first != scores.end(); first += size) {
    const std::vector<int> order = best_first({first, first + size});
    of_groups.push_back(first[order[0]] + (spec.group_best == 2 ? first[order[1]] : 0));
  }
  const std::vector<int> order = best_first(of_groups);
  for (const std::size_t group : std::span{order}.subspan(spec.top_groups))
    std::fill_n(&scores[group * size], size, -HUGE_VAL);
}

}  // namespace

std::vector<Sample<RouteExpertsSpec>> Self::samples() {
  return {{{.experts = 128, .top_k = 8, .normalize = true}, {{"tokens", 9}}},
          {{DType::f32, 256, 8, true, true, true, 2.5, 8, 4, 2}, {{"tokens", 33}}},
          {{DType::bf16, 160, 6, false, false, false, 16, 8, 3}, {{"tokens", 20}}},
          {{.dtype = DType::f16, .experts = 5, .top_k = 5, .sigmoid = true}, {{"tokens", 3}}}};
}

/// For a check, logits are on a coarse grid, and so often tie.
Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const std::int64_t tokens = sizes.at("tokens");
  const auto coarse = [](std::int64_t /*index*/, double noise) { return std::round(4 * noise) / 2; };
  Problem problem{
      .operands = {{"logits", spec.dtype, {tokens, spec.experts}, with_options ? +coarse : normal},
                   {"chosen", DType::i32, {tokens, spec.top_k}},
                   {"weights", DType::f32, {tokens, spec.top_k}}}};
  if (spec.bias)
    problem.operands.push_back(
        {"bias", DType::f32, {spec.experts}, [](std::int64_t /*index*/, double noise) { return noise / 8; }});
  if (spec.scales) problem.operands.push_back({"scales", DType::f32, {spec.experts}, cache_scale});
  problem.work.bytes = bytes_of(problem.operands);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::span all{inputs.at("logits")};
  Outputs outputs{{"chosen", {}}, {"weights", {}}};
  for (std::size_t first = 0; first < all.size(); first += spec.experts) {
    const auto logits = all.subspan(first, spec.experts);
    const std::vector<double> shares = shares_of(spec, logits);
    std::vector<double> scores = shares;
    if (spec.bias) std::ranges::transform(scores, inputs.at("bias"), scores.begin(), std::plus{});
    keep_best_groups(spec, scores);
    std::vector<int> chosen = best_first(scores);
    chosen.resize(spec.top_k);

    double total = 0;
    for (const int expert : chosen) total += shares[expert];
    // The exponential loses a rounding for each unit of its argument, and the rest are for the two sums.
    const double roundings = 32 + 2 * (std::ranges::max(logits) - std::ranges::min(logits));
    for (const int expert : chosen) {
      const double weight = spec.scale * shares[expert] / (spec.normalize ? total : 1) *
                            (spec.scales ? inputs.at("scales")[expert] : 1);
      outputs["chosen"].push_back({static_cast<double>(expert)});
      outputs["weights"].push_back({weight, std::abs(weight) * roundings * f32_roundoff});
    }
  }
  return outputs;
}

}  // namespace kjit::ops
