// The rotation that `rope` and `qkv_postprocess` share.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include <kjit/ops/rope.hpp>

#include "ops/definition.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

inline constexpr int max_head_dim = 1024;

/// theta^(-2j / pairing_dim) for each of `pairs`.
std::vector<double> geometric_frequencies(int pairs, int pairing_dim, double theta);

/// The rotation that a spec's fields describe.
class Rotary {
 public:
  /// Checks the spec's rotary fields and fills in their defaults.
  template <class Spec>
  static Rotary resolve(Spec& spec, int least_rotary_dim) {
    spec.rotary_dim = spec.rotary_dim.value_or(spec.head_dim);
    spec.pairing_dim = spec.pairing_dim.value_or(*spec.rotary_dim);
    Rotary rotary{spec};
    rotary.check(least_rotary_dim);
    return rotary;
  }

  /// For a spec that is already resolved.
  template <class Spec>
  explicit Rotary(const Spec& spec)
      : dtype_{spec.dtype},
        head_dim_{spec.head_dim},
        rotary_dim_{*spec.rotary_dim},
        pairing_dim_{*spec.pairing_dim},
        theta_{spec.theta},
        interleaved_{spec.interleaved},
        given_frequencies_{spec.frequencies},
        scale_{spec.scale} {}

  /// Sets what kernels_src/common/rotary.cuh reads.
  void configure(Config& config) const;

  /// The reference: turns one token's heads in place.
  void rotate(std::span<Expected> heads, std::span<const double> frequencies, std::int64_t position) const;

  std::vector<double> frequencies() const;

 private:
  void check(int least_rotary_dim) const;

  /// The two elements of a pair.
  std::pair<int, int> elements_of(int pair) const {
    return interleaved_ ? std::pair{2 * pair, 2 * pair + 1} : std::pair{pair, pair + pairing_dim_ / 2};
  }

  DType dtype_;
  int head_dim_;
  int rotary_dim_;
  int pairing_dim_;
  double theta_;
  bool interleaved_;
  std::vector<double> given_frequencies_;
  double scale_;
};

void rotary_fields(auto& spec, auto& visit) {
  visit("rotary_dim", spec.rotary_dim, "how many elements turn; head_dim by default");
  visit("pairing_dim", spec.pairing_dim, "element j turns with j + pairing_dim / 2; rotary_dim by default");
  visit("theta", spec.theta, "pair j turns by position * theta^(-2j / pairing_dim)");
  visit("interleaved", spec.interleaved, "pair j is elements 2j and 2j + 1");
  visit("frequencies", spec.frequencies, "radians per position for each pair, in place of theta's");
  visit("scale", spec.scale, "multiplies the elements that turn");
}

/// Adds "start_position" to a problem and, `with_options`, a "positions" tensor that reaches 2^20.
void add_positions(Problem& problem, std::int64_t tokens, bool with_options);
std::int64_t position_of(const Inputs& inputs, std::size_t token);

}  // namespace kjit::ops
