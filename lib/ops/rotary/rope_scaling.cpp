#include <kjit/ops/rope_scaling.hpp>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/fail.hpp"
#include "ops/rotary/rotary.hpp"
#include "ops/spec_checks.hpp"

namespace kjit {
namespace {

constexpr double turn = 2 * std::numbers::pi;

/// Theta's frequencies, each divided by `factor` except for the share `kept(pair, frequency)` of it.
template <class Scaling, class Kept>
std::vector<double> stretch(int rotary_dim, double theta, const Scaling& scaling, const Kept& kept) {
  ops::require_multiple("rotary_dim", rotary_dim, 2);
  ops::require_range("rotary_dim", rotary_dim, 2, ops::max_head_dim);
  ops::require_positive("theta", theta);
  ops::require_positive("factor", scaling.factor);
  ops::require_positive("original_max_position_embeddings", scaling.original_max_position_embeddings);

  std::vector<double> frequencies = ops::geometric_frequencies(rotary_dim / 2, rotary_dim, theta);
  int pair = 0;
  for (double& frequency : frequencies) {
    frequency =
        std::lerp(frequency / scaling.factor, frequency, std::clamp(kept(pair++, frequency), 0.0, 1.0));
  }
  return frequencies;
}

}  // namespace

std::vector<double> llama3_frequencies(int rotary_dim, double theta, const Llama3Scaling& scaling) {
  return blaming("llama3_frequencies", [&] {
    const double band = scaling.high_freq_factor - scaling.low_freq_factor;
    ops::require_positive("high_freq_factor - low_freq_factor", band);
    return stretch(rotary_dim, theta, scaling, [&](int /*pair*/, double frequency) {
      const double turns_in_context = scaling.original_max_position_embeddings * frequency / turn;
      return (turns_in_context - scaling.low_freq_factor) / band;
    });
  });
}

std::vector<double> yarn_frequencies(int rotary_dim, double theta, const YarnScaling& scaling) {
  return blaming("yarn_frequencies", [&] {
    ops::require_positive("beta_slow", scaling.beta_slow);
    ops::require_not_negative("beta_fast - beta_slow", scaling.beta_fast - scaling.beta_slow);
    ops::require_positive("theta - 1", theta - 1);
    const auto pair_that_turns = [&](double times) {
      return rotary_dim * std::log(scaling.original_max_position_embeddings / (times * turn)) /
             (2 * std::log(theta));
    };
    const double fast = pair_that_turns(scaling.beta_fast);
    const double slow = pair_that_turns(scaling.beta_slow);
    const double low = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
    const double high = std::min(scaling.truncate ? std::ceil(slow) : slow, rotary_dim - 1.0);
    return stretch(rotary_dim, theta, scaling, [&](int pair, double /*frequency*/) {
      return 1 - (pair - low) / std::max(high - low, 1e-3);
    });
  });
}

double yarn_scale(const YarnScaling& scaling) {
  return scaling.factor <= 1 ? 1 : 1 + 0.1 * std::log(scaling.factor);
}

}  // namespace kjit
