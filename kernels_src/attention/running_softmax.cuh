// A softmax that meets its keys a tile at a time, for the two rows that a thread has of a product.
#pragma once

#include "../common/mma.cuh"
#include "../common/ragged.h"
#include "../common/reduce.cuh"
#include "partial.cuh"

namespace kjit::device {

/// A store that never happens. Without it, ptxas puts work off until it has waited for the product that the
/// work should overlap.
inline void compute_by_now(float not_negative) {
  asm volatile(
      "{ .reg .pred p; setp.lt.f32 p, %0, 0.0; @p st.volatile.shared.f32 [%1], %0; }" ::"f"(not_negative),
      "r"(0)
      : "memory");
}

/// Weights may grow to 2^Headroom before their anchor follows, so that it seldom does.
/// It is `Overlapped` if its own group has a product under way.
template <class Config, int Headroom = 3, bool Overlapped = true>
class RunningSoftmax {
 public:
  using PerRow = Array<float, 2>;

  struct Fading {
    template <class Fragments>
    void apply(Fragments& sums) const {
      if (!needed) return;
#pragma unroll
      for (int i = 0; i < 4 * sums.size; ++i) sums[i / 4][i % 4] *= factors[i / 2 % 2];
    }

    bool needed;
    PerRow factors;
    bool vanished = false;  // all the warp's weights are zero
  };

  template <class Fragments>
  static void hide_all_but(Fragments& scores, int row, Range seen) {
    const Range own{seen.begin - 2 * quad_lane(), seen.end - 2 * quad_lane()};
#pragma unroll
    for (int i = 0; i < 2 * scores.size; ++i) {
      const int key = i / 2 * 8 + i % 2;
      if (key >= own.end || (hides_early_keys<Config> && key < own.begin))
        scores[i / 2][2 * row + i % 2] = hidden_score();
    }
  }

  /// Turns scores into weights. Gives what that does to earlier ones. If the Config is `tilted`, each of the
  /// thread's scores lacks its row's offset.
  template <class Fragments>
  Fading weigh(Fragments& scores, const PerRow& offsets) {
    PerRow highest;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      highest[row] = scores[0][2 * row];
#pragma unroll
      for (int i = 1; i < 2 * scores.size; ++i)
        highest[row] = fmaxf(highest[row], scores[i / 2][2 * row + i % 2]);
      if constexpr (Config::tilted) highest[row] += offsets[row];
    }
    if (Config::scores_by_key && __all_sync(all_lanes, vanishes(highest[0], 0) & vanishes(highest[1], 1))) {
#pragma unroll
      for (int i = 0; i < 4 * scores.size; ++i)
        asm volatile("mov.f32 %0, 0.0;" : "+f"(scores[i / 4][i % 4]));  // in place
      return {false, {}, true};
    }
    const bool far = is_far(0) | is_far(1);
    Fading fading{__any_sync(all_lanes, far | outgrows(highest[0], 0) | outgrows(highest[1], 1)) != 0};
    PerRow levels{level(0), level(1)};
    if (fading.needed) {
      fading.factors = raise_anchors(highest);
      levels = {is_far(0) ? 0 : level(0), is_far(1) ? 0 : level(1)};
      if (!Config::tilted && __any_sync(all_lanes, is_far(0) | is_far(1))) subtract_far_anchors(scores);
    }
#pragma unroll
    for (int row = 0; Config::tilted && row < 2; ++row)
      levels[row] = fmaxf((anchors_[row] - offsets[row]) * Config::log2_scale, lowest_level);
#pragma unroll
    for (int i = 0; i < 4 * scores.size; ++i) {
      float& score = scores[i / 4][i % 4];
      score = fast_exp2(fmaf(score, Config::log2_scale, -levels[i / 2 % 2]));
      totals_[i / 2 % 2] += score;
    }
    if constexpr (Overlapped) compute_by_now(totals_[0] + totals_[1]);
    return fading;
  }

  /// A row's level and weight, with no sums.
  Partial total(int row) const {
    return {{}, fmaxf(level(row), lowest_level), across_lanes<1, 4>(totals_[row], Plus{})};
  }

 private:
  float level(int row) const { return __fmul_rn(anchors_[row], Config::log2_scale); }
  bool outgrows(float score, int row) const {
    return (score - anchors_[row]) * Config::log2_scale > Headroom;
  }

  /// Its weight would be exactly zero, as most are far down a bias's slope.
  bool vanishes(float score, int row) const { return (score - anchors_[row]) * Config::log2_scale < -128; }

  /// The level's own rounding would then show in the weights, so the anchor is subtracted before the scaling.
  bool is_far(int row) const { return !Config::tilted && fabsf(level(row)) > 256; }

  template <class Fragments>
  void subtract_far_anchors(Fragments& scores) const {
#pragma unroll
    for (int i = 0; i < 4 * scores.size; ++i)
      scores[i / 4][i % 4] -= is_far(i / 2 % 2) ? anchors_[i / 2 % 2] : 0;
  }

  /// A row's anchor moves on its own scores alone, whichever row of the warp asked.
  PerRow raise_anchors(const PerRow& own_highest) {
    PerRow factors;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float highest = across_lanes<1, 4>(own_highest[row], Larger{});
      const float anchor = outgrows(highest, row) ? highest : anchors_[row];
      factors[row] = fast_exp2((anchors_[row] - anchor) * Config::log2_scale);
      totals_[row] *= factors[row];
      anchors_[row] = anchor;
    }
    return factors;
  }

  PerRow anchors_{-0x1p127F, -0x1p127F};  // the scores whose weight is 1
  PerRow totals_{};                       // of the thread's own keys
};

}  // namespace kjit::device
