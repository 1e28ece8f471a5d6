// For both the host compiler and NVRTC.
#pragma once

#include "../common/views.h"

namespace kjit::device {

enum : int {
  cutoff_threads = 1024,
  rank_bins = 4096,
  unranked = rank_bins * rank_bins,
  ranks_per_unit = unranked / 32,
};

/// How far a scaled logit lies below the highest. From 32 on, no noise can make up for it.
constexpr unsigned rank_of(float logit, float highest, float inverse_temperature) {
  const float rank = logit == highest ? 0 : (highest - logit) * inverse_temperature * int{ranks_per_unit};
  return rank < int{unranked} ? static_cast<unsigned>(rank) : unsigned{unranked};
}

/// SplitMix64's output function.
constexpr unsigned long long mixed(unsigned long long bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

/// Random bits for each token of one draw.
struct Noise {
  constexpr Noise(long long seed, long long position, long long row)
      : key{mixed(mixed(mixed(seed) + position) + row)} {}

  constexpr unsigned operator[](int token) const {
    return mixed(key + (token + 1ULL) * 0x9e3779b97f4a7c15) >> 32;
  }

  unsigned long long key;
};

struct alignas(8) Group {
  float best;  // of its logits
  float mass;  // of its tokens, were that the row's highest; only without top-k
};

struct Cutoff {
  float highest;
  unsigned rank;  // the last that may be chosen
};

struct SampleParams {
  InputRows logits;
  int* tokens;
  Positions positions;
  long long seed;
  float inverse_temperature;  // 0 for the argmax
  int top_k;                  // 0 for all
  float top_p;
  Cutoff* cutoffs;           // for each row, or null if all may be chosen
  Group* groups;             // a warp's worth for each part, if there are cutoffs
  unsigned long long* best;  // for each part of each row
};

}  // namespace kjit::device
