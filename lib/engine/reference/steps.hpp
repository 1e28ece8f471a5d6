// Each kind of step as its equations read, in f32 on the CPU. It shares no arithmetic with the kernels.
#pragma once

#include <array>
#include <cmath>
#include <numeric>

#include "engine/reference/engine.hpp"

namespace kjit::models {

using Vector = std::vector<float>;
using Rows = std::vector<Vector>;  // one for each token

constexpr std::size_t products_for_thread = 1 << 20;  // starting one costs more than fewer

inline float dot(const float* a, const float* b, std::size_t size) {
  std::array<float, 16> sums{};  // independent, so that the compiler may keep them in vectors
  std::size_t i = 0;
  for (; i + sums.size() <= size; i += sums.size()) {
#pragma GCC unroll 16
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::inner_product(a + i, a + size, b + i, std::reduce(sums.begin(), sums.end()));
}

inline float inverse_rms(const float* x, std::size_t size, double epsilon) {
  return 1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + static_cast<float>(epsilon));
}

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

/// What a recurrence keeps of a sequence.
struct Memory {
  Rows recent;   // inputs of the convolution
  Vector state;  // a row for each output
};

class ReferenceSteps {
 public:
  explicit ReferenceSteps(const HostWeights& weights) : weights_{weights} {}

  /// Zeros for a token that is another rank's.
  Vector look_up(const Lookup& step, int token) const;
  Rows normalized(const Norm& step, Rows x) const;
  void rescale(const Norm& step, Rows& hidden) const;
  Rows project(const Projection& step, const Rows& x) const;
  Rows logits(const Head& step, const Rows& hidden) const;

  /// Normalises and turns the queries and keys in x.
  void prepare_heads(const Attention& step, Vector& x, int position, Reach reach) const;

  /// The mean squares of the queries in x and of its keys, and the norms by those.
  static Vector joint_means(const Attention& step, const Vector& x);
  void normalize_jointly(const Attention& step, Vector& x, const Vector& means) const;

  static void round_to_fp8(const Attention& step, Vector& keys_and_values);

  /// `seen` has, for each token that this one attends to, its keys and then its values.
  Vector attend(const Attention& step, const Vector& x, const std::vector<const float*>& seen) const;

  /// A latent attention as the usual one that it stands for. Each head has its rotated pairs first, and zeros
  /// make its key and its value equally long.
  static Attention as_usual(const Mla& step);
  Rows expand(const Mla& step, const Rows& x) const;
  static Vector without_zeros(const Mla& step, const Vector& outputs);

  Rows mix_experts(const Moe& step, const Rows& x, const Rows& routed) const;
  Vector gate_by_token(const TokenGate& step, Vector x, int token) const;

  Vector recur(const DeltaNet& step, const Vector& x, Memory& memory) const;
  Vector recur(const Mamba& step, const Vector& x, Memory& memory) const;

 private:
  void normalize(const Norm& step, float* x) const;
  Rows multiply(const Weight& weight, Rows x, int in_stack = 0) const;
  void finish(Vector& x, const Weight& bias, const Gate& gate = {}, const ValueChange& change = {},
              int in_stack = 0) const;
  Vector convolve(const Recurrence& step, const float* x, Memory& memory) const;

  const HostWeights& weights_;
};

}  // namespace kjit::models
