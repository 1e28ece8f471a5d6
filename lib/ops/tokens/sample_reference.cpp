#include <algorithm>
#include <cmath>

#include "ops/tokens/sample.hpp"

namespace kjit::ops {

using Self = Definition<SampleSpec>;

using Greedy = Definition<ArgmaxSpec>;

namespace {

/// The last rank that top-k and top-p keep.
unsigned cutoff_of(const Draw& draw, std::vector<unsigned> ranks) {
  std::erase(ranks, device::unranked);
  if (ranks.empty()) return 0;
  std::ranges::sort(ranks);
  if (draw.top_k > 0 && draw.top_k < std::ssize(ranks))
    ranks.erase(std::ranges::upper_bound(ranks, +ranks[draw.top_k - 1]), ranks.end());
  std::vector<double> masses;
  masses.reserve(ranks.size());
  double total = 0;
  for (const unsigned rank : ranks)
    masses.push_back(total += std::exp(-1.0 * rank / int{device::ranks_per_unit}));
  return ranks[std::ranges::lower_bound(masses, draw.top_p * total) - masses.begin()];
}

Problem problem_for(const auto& spec, const Sizes& sizes) {
  const auto logit = [](std::int64_t index, double noise) {
    return index % 97 == 0 ? NAN : index % 89 == 0 ? -HUGE_VAL : 2 * noise;
  };
  Problem problem{.operands = {{"logits", spec.dtype, {sizes.at("rows"), spec.vocabulary}, logit},
                               {"tokens", DType::i32, {sizes.at("rows")}}}};
  problem.work = {bytes_of(problem.operands)};
  return problem;
}

Outputs choose_all(const Draw& draw, int vocabulary, const Inputs& inputs, std::int64_t start_position) {
  const std::vector<float> logits(inputs.at("logits").begin(), inputs.at("logits").end());
  std::vector<Expected> tokens;
  for (std::int64_t row = 0; row < std::ssize(logits) / vocabulary; ++row) {
    const auto offset =
        inputs.contains("positions") ? static_cast<std::int64_t>(inputs.at("positions")[row]) : row;
    tokens.push_back({1.0 * draw.choose(std::span{logits}.subspan(row * vocabulary, vocabulary),
                                        start_position + offset, row)});
  }
  return {{"tokens", std::move(tokens)}};
}

}  // namespace

int Draw::choose(std::span<const float> logits, std::int64_t position, std::int64_t row) const {
  const auto by_value = [](auto a, auto b) { return a < b || (std::isnan(a) && !std::isnan(b)); };
  const auto best = std::ranges::max_element(logits, by_value);
  if (!(*best > -HUGE_VALF)) return no_token;
  if (inverse_temperature == 0) return static_cast<int>(best - logits.begin());

  std::vector<unsigned> ranks;
  for (const float logit : logits) ranks.push_back(device::rank_of(logit, *best, inverse_temperature));
  const unsigned cutoff = top_k > 0 || top_p < 1 ? cutoff_of(*this, ranks) : unsigned{device::unranked};
  const device::Noise noise{seed, position, row};
  std::vector<double> scores(logits.size(), NAN);
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (ranks[token] > cutoff) continue;
    scores[token] =
        1.0 * logits[token] * inverse_temperature - std::log(-std::log1p(-(noise[token] + 0.5) * 0x1p-32));
  }
  return static_cast<int>(std::ranges::max_element(scores, by_value) - scores.begin());
}

std::vector<Sample<ArgmaxSpec>> Greedy::samples() {
  return {{{.vocabulary = 248320}, {{"rows", 2}}}, {{DType::bf16, 5001}, {{"rows", 40}}}};
}

Problem Greedy::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  return problem_for(spec, sizes);
}

Outputs Greedy::reference(const Spec& spec, const Inputs& inputs) {
  return choose_all({0, 0, 1, 0}, spec.vocabulary, inputs, 0);
}

std::vector<Sample<SampleSpec>> Self::samples() {
  return {{{.vocabulary = 248320}, {{"rows", 2}}}, {{DType::f16, 301}, {{"rows", 200}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  Problem problem = problem_for(spec, sizes);
  problem.scalars = {{"temperature", 1.25},
                     {"top_k", with_options ? 40 : 0},
                     {"top_p", with_options ? 0.8 : 1},
                     {"seed", 7},
                     {"start_position", 100}};
  if (with_options) problem.operands.push_back({"positions", DType::i64, {sizes.at("rows")}, activation});
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const auto whole = [&](const char* argument) { return static_cast<std::int64_t>(inputs.at(argument)[0]); };
  const Draw draw{inputs.at("temperature")[0], whole("top_k"), inputs.at("top_p")[0], whole("seed")};
  return choose_all(draw, spec.vocabulary, inputs, whole("start_position"));
}

}  // namespace kjit::ops
