#include <algorithm>
#include <cmath>

#include "core/math.hpp"
#include "ops/tokens/sample.hpp"

namespace kjit::ops {

using Self = Definition<SampleSpec>;

using Greedy = Definition<ArgmaxSpec>;

namespace {

constexpr int top_count = 5;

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

/// Each row has its own settings, and some have none of a kind.
void add_row_settings(Problem& problem, std::int64_t rows, int vocabulary) {
  const auto in_turn = [&](const char* name, DType dtype, const std::vector<double>& values) {
    problem.operands.push_back({name, dtype, {rows}, [values](std::int64_t row, double /*noise*/) {
                                  return values[row % std::ssize(values)];
                                }});
  };
  in_turn("temperatures", DType::f32, {1.25, 0.5, 1, 0, 2});
  in_turn("top_ks", DType::i32, {40, 0, 3, 0, -1, 5000, 0});
  in_turn("top_ps", DType::f32, {0.8, 0.95, 1});
  in_turn("min_ps", DType::f32, {0, 0, 0, 0.05});
  in_turn("seeds", DType::i64, {7, -3, 0x1p40});
  in_turn("repetition_penalties", DType::f32, {1.3, 1});
  in_turn("presence_penalties", DType::f32, {0.5, 0, 0, -1});
  in_turn("frequency_penalties", DType::f32, {0.25, 0});
  const auto count = [](std::int64_t /*index*/, double noise) { return std::max(std::round(noise), -1.0); };
  const auto bits = [](std::int64_t /*index*/, double noise) { return std::fmod(noise * 1e13, 0x1p31); };
  problem.operands.insert(problem.operands.end(),
                          {{"positions", DType::i64, {rows}, activation},
                           {"counts", DType::i32, {rows, vocabulary}, count},
                           {"mask", DType::i32, {rows, ceil_div(vocabulary, 32)}, bits},
                           {"log_probs", DType::f32, {rows}},
                           {"top_tokens", DType::i32, {rows, top_count}},
                           {"top_log_probs", DType::f32, {rows, top_count}}});
}

/// One row of a call.
struct Row {
  /// Its entry in a tensor, or else the value for all rows.
  double setting(const std::string& name, double otherwise = 0) const {
    if (inputs.contains(name + 's')) return inputs.at(name + 's')[index];
    return inputs.contains(name) ? inputs.at(name)[0] : otherwise;
  }
  std::int64_t whole(const std::string& name, double otherwise = 0) const {
    return static_cast<std::int64_t>(setting(name, otherwise));
  }

  std::vector<float> raw_logits() const {
    const double* first = &inputs.at("logits")[index * vocabulary];
    return {first, first + vocabulary};
  }

  /// In f32, as they decide ranks.
  std::vector<float> adjusted_logits() const {
    std::vector<float> logits = raw_logits();
    if (!inputs.contains("counts")) return logits;
    const auto penalty = [&](const char* name) { return static_cast<float>(inputs.at(name)[index]); };
    const Penalties penalties{penalty("repetition_penalties"), penalty("presence_penalties"),
                              penalty("frequency_penalties")};
    const double* counts = &inputs.at("counts")[index * vocabulary];
    const double* mask = &inputs.at("mask")[index * ceil_div(vocabulary, 32)];
    for (std::size_t token = 0; token < logits.size(); ++token) {
      const bool allowed = (static_cast<std::int64_t>(mask[token / 32]) >> token % 32 & 1) != 0;
      logits[token] =
          allowed ? penalties.applied(logits[token], static_cast<int>(counts[token])) : -HUGE_VALF;
    }
    return logits;
  }

  int choose() const {
    const Draw draw{setting("temperature"), whole("top_k"), setting("top_p", 1), whole("seed"),
                    setting("min_p")};
    const std::int64_t number = inputs.contains("seeds") ? 0 : index;
    return draw.choose(adjusted_logits(),
                       whole("start_position") + whole("position", static_cast<double>(number)), number);
  }

  const Inputs& inputs;
  std::int64_t vocabulary;
  std::int64_t index;
};

void add_log_probs(const std::vector<float>& logits, int chosen, Outputs& outputs) {
  const LogProbs log_probs{logits};
  const auto log_prob = [&](int token) -> Expected {
    if (token == no_token) return {-HUGE_VAL};
    const double value = log_probs.of(token);
    return {value, (32 + 4 * std::abs(value)) * f32_roundoff};
  };
  outputs["log_probs"].push_back(log_prob(chosen));
  for (const int token : log_probs.likeliest(top_count)) {
    outputs["top_tokens"].push_back({1.0 * token});
    outputs["top_log_probs"].push_back(log_prob(token));
  }
}

Outputs choose_all(int vocabulary, const Inputs& inputs) {
  Outputs outputs{{"tokens", {}}, {"log_probs", {}}, {"top_tokens", {}}, {"top_log_probs", {}}};
  for (std::int64_t index = 0; index < std::ssize(inputs.at("logits")) / vocabulary; ++index) {
    const Row row{inputs, vocabulary, index};
    const int token = row.choose();
    outputs["tokens"].push_back({1.0 * token});
    if (inputs.contains("seeds")) add_log_probs(row.raw_logits(), token, outputs);
  }
  return outputs;
}

}  // namespace

float Penalties::applied(float logit, int count) const {
  if (count != 0) logit *= logit > 0 ? 1 / repetition : repetition;
  return count > 0 ? std::fma(-frequency, static_cast<float>(count), logit) - presence : logit;
}

LogProbs::LogProbs(std::span<const float> logits) : logits_{logits} {
  for (const float logit : logits) highest_ = std::fmax(highest_, logit);
  double mass = 0;
  for (const float logit : logits) mass += logit > -HUGE_VALF ? std::exp(logit - highest_) : 0;
  log_mass_ = std::log(mass);
}

double LogProbs::of(int token) const {
  return token == no_token ? -HUGE_VAL : logits_[token] - highest_ - log_mass_;
}

std::vector<int> LogProbs::likeliest(int count) const {
  std::vector<int> possible;
  for (int token = 0; token < std::ssize(logits_); ++token) {
    if (logits_[token] > -HUGE_VALF) possible.push_back(token);
  }
  std::vector<int> best(count, no_token);
  const auto order = [&](int token) { return std::pair{-logits_[token], token}; };
  std::ranges::partial_sort_copy(possible, best, {}, order, order);
  return best;
}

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
    if (ranks[token] > cutoff ||
        (min_p > 0 && std::exp(-1.0 * ranks[token] / int{device::ranks_per_unit}) < min_p))
      continue;
    scores[token] =
        1.0 * logits[token] * inverse_temperature - std::log(-std::log1p(-(noise[token] + 0.5) * 0x1p-32));
  }
  return static_cast<int>(std::ranges::max_element(scores, by_value) - scores.begin());
}

std::vector<Sample<ArgmaxSpec>> Greedy::samples() {
  return {{{.vocabulary = 248320}, {{"rows", 2}}},
          {{DType::bf16, 5001}, {{"rows", 40}}},
          {{DType::f16, 70}, {{"rows", 2201}}}};
}

Problem Greedy::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  return problem_for(spec, sizes);
}

Outputs Greedy::reference(const Spec& spec, const Inputs& inputs) {
  return choose_all(spec.vocabulary, inputs);
}

std::vector<Sample<SampleSpec>> Self::samples() {
  return {{{.vocabulary = 248320}, {{"rows", 2}}}, {{DType::f16, 301}, {{"rows", 2200}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  Problem problem = problem_for(spec, sizes);
  problem.scalars = {{"temperature", 1.25}, {"seed", 7}, {"start_position", 100}};
  if (with_options) add_row_settings(problem, sizes.at("rows"), spec.vocabulary);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  return choose_all(spec.vocabulary, inputs);
}

}  // namespace kjit::ops
