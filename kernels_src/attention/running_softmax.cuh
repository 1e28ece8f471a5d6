// A softmax that meets its keys a tile at a time, for the two rows that a thread has of a product.
#pragma once

#include "../common/mma.cuh"
#include "../common/reduce.cuh"
#include "partial.cuh"

namespace kjit::device {

template <class Config>
class RunningSoftmax {
 public:
  using PerRow = Array<float, 2>;

  /// The warp's top row sees the keys up to `last_seen`, and each further row one more.
  template <class Fragments>
  static void hide_later_keys(Fragments& scores, int last_seen) {
    if (last_seen >= 8 * scores.size - 1) return;
    const int own_last = last_seen + quad() - 2 * quad_lane();
#pragma unroll
    for (int i = 0; i < 4 * scores.size; ++i) {
      if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > own_last) scores[i / 4][i % 4] = hidden_score();
    }
  }

  /// Turns scores into weights, relative to the highest score so far. Gives what that does to earlier ones.
  template <class Fragments>
  PerRow weigh(Fragments& scores) {
    PerRow fading;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float highest = highest_[row];
#pragma unroll
      for (int f = 0; f < scores.size; ++f)
        highest = fmaxf(highest, fmaxf(scores[f][2 * row], scores[f][2 * row + 1]));
      highest = across_lanes<1, 4>(highest, Larger{});
      const auto weight_of = [&](float score) { return fast_exp2((score - highest) * Config::log2_scale); };
      fading[row] = weight_of(highest_[row]);
      highest_[row] = highest;
      totals_[row] *= fading[row];
#pragma unroll
      for (int i = 0; i < 2 * scores.size; ++i) {
        float& score = scores[i / 2][2 * row + i % 2];
        score = weight_of(score);
        totals_[row] += score;
      }
    }
    return fading;
  }

  float total(int row) const {
    const float pair = totals_[row] + __shfl_xor_sync(all_lanes, totals_[row], 1);
    return pair + __shfl_xor_sync(all_lanes, pair, 2);
  }

 private:
  PerRow highest_{-0x1p127F, -0x1p127F};
  PerRow totals_{};  // of the thread's own keys
};

}  // namespace kjit::device
