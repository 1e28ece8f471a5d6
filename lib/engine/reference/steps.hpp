// Each kind of step as its equations read, in f32 on the CPU. It shares no arithmetic with the kernels.
#pragma once

#include "engine/reference/engine.hpp"

namespace kjit::models {

using Vector = std::vector<float>;
using Rows = std::vector<Vector>;  // one for each token

constexpr std::size_t products_for_thread = 1 << 20;  // starting one costs more than fewer

/// What a DeltaNet keeps of a sequence.
struct Recurrence {
  Rows recent;   // inputs of the convolution
  Vector state;  // [value heads, value_dim, key_dim]
};

class ReferenceSteps {
 public:
  explicit ReferenceSteps(const HostWeights& weights) : weights_{weights} {}

  /// Zeros for a token that is another rank's.
  Vector look_up(const Lookup& step, int token) const;
  Rows normalized(const Norm& step, Rows x) const;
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

  Rows mix_experts(const Moe& step, const Rows& x) const;

  Vector recur(const DeltaNet& step, const Vector& x, Recurrence& memory) const;

 private:
  void normalize(const Norm& step, float* x) const;
  Rows multiply(const Weight& weight, Rows x, int in_stack = 0) const;
  void finish(Vector& x, const Weight& bias, const Gate& gate = {}, const ValueChange& change = {}, int in_stack = 0) const;
  Vector convolve(const DeltaNet& step, const Vector& x, Recurrence& memory) const;

  const HostWeights& weights_;
};

}  // namespace kjit::models
