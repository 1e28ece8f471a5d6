#include "ops/rotary/rotary.hpp"

#include <cmath>
#include <numbers>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "ops/rotary/head_tiling.hpp"
#include "ops/spec_checks.hpp"

namespace kjit::ops {
namespace {

/// An angle as a 64-bit fraction of a turn.
std::uint64_t to_turns(double radians) {
  const double turns = std::abs(radians) / (2 * std::numbers::pi);
  const auto fraction = static_cast<std::uint64_t>(std::ldexp(turns - std::floor(turns), 64));
  return radians < 0 ? 0 - fraction : fraction;
}

}  // namespace

std::vector<double> geometric_frequencies(int pairs, int pairing_dim, double theta) {
  std::vector<double> frequencies;
  frequencies.reserve(static_cast<std::size_t>(pairs));
  for (int pair = 0; pair < pairs; ++pair) frequencies.push_back(std::pow(theta, -2.0 * pair / pairing_dim));
  return frequencies;
}

void Rotary::check(int least_rotary_dim) const {
  require_multiple("rotary_dim", rotary_dim_, 2);
  require_range("rotary_dim", rotary_dim_, least_rotary_dim, head_dim_, "head_dim");
  require_multiple("pairing_dim", pairing_dim_, 2);
  require_range("pairing_dim", pairing_dim_, rotary_dim_, head_dim_, "rotary_dim to head_dim");
  require_positive("theta", theta_);
  require_positive("1 / theta", 1 / theta_);
  require_positive("scale", scale_);
  if (!given_frequencies_.empty() && std::ssize(given_frequencies_) != rotary_dim_ / 2) {
    fail("frequencies must have rotary_dim / 2 = {} values, got {}", rotary_dim_ / 2,
         given_frequencies_.size());
  }
  for (const double frequency : given_frequencies_) {
    if (!std::isfinite(frequency)) fail("frequencies must be finite, got {}", frequency);
  }
}

std::vector<double> Rotary::frequencies() const {
  return given_frequencies_.empty() ? geometric_frequencies(rotary_dim_ / 2, pairing_dim_, theta_)
                                    : given_frequencies_;
}

void Rotary::configure(Config& config) const {
  const HeadShape head{dtype_, head_dim_};
  std::vector<std::uint64_t> turns(static_cast<std::size_t>(head.padded_dim()));
  int pair = 0;
  for (const double frequency : frequencies()) {
    const auto [first, second] = elements_of(pair++);
    turns[head.table_index(first)] = to_turns(-frequency);
    turns[head.table_index(second)] = to_turns(frequency);
  }
  config.set("head_dim", head_dim_)
      .set("rotary_dim", rotary_dim_)
      .set("pairing_dim", pairing_dim_)
      .set("interleaved", interleaved_)
      .set("rotary_scale", static_cast<float>(scale_))
      .set("turns", turns);
}

void Rotary::rotate(std::span<Expected> heads, std::span<const double> frequencies,
                    std::int64_t position) const {
  // The 16-bit kernels take sines from the hardware's approximation, which is good to 2^-20 with its
  // argument.
  const double arithmetic = size_of(dtype_) == 2 ? 0x1p-20 : 4 * f32_roundoff;
  for (int pair = 0; pair < rotary_dim_ / 2; ++pair) {
    const double angle = static_cast<double>(position) * frequencies[pair];
    const double cos = scale_ * std::cos(angle);
    const double sin = scale_ * std::sin(angle);
    const auto [first, second] = elements_of(pair);
    for (std::size_t head = 0; head < heads.size(); head += head_dim_) {
      const Expected a = heads[head + first];
      const Expected b = heads[head + second];
      const double own = arithmetic * scale_ * (std::abs(a.value) + std::abs(b.value));
      heads[head + first] = {a.value * cos - b.value * sin,
                             own + a.slack * std::abs(cos) + b.slack * std::abs(sin)};
      heads[head + second] = {b.value * cos + a.value * sin,
                              own + b.slack * std::abs(cos) + a.slack * std::abs(sin)};
    }
  }
}

void add_positions(Problem& problem, std::int64_t tokens, bool with_options) {
  problem.scalars["start_position"] = with_options ? -7 : 3;
  if (!with_options) return;
  const auto scattered = [](std::int64_t token, double /*noise*/) {
    return static_cast<double>((1 << 20) + 7 - token * 104729 % (1 << 20));
  };
  problem.operands.push_back({"positions", tokens % 2 == 0 ? DType::i32 : DType::i64, {tokens}, scattered});
}

std::int64_t position_of(const Inputs& inputs, std::size_t token) {
  const auto positions = inputs.find("positions");
  const double offset = positions == inputs.end() ? static_cast<double>(token) : positions->second[token];
  return static_cast<std::int64_t>(inputs.at("start_position")[0] + offset);
}

}  // namespace kjit::ops
