// For both the host compiler and NVRTC.
#pragma once

#include "../common/views.h"

namespace kjit::device {

enum : int {
  cutoff_threads = 1024,
  parts_per_block = 4,
  max_top_count = 32,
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

/// What one pass finds out about some of a row's tokens.
struct alignas(16) Group {
  float best;   // of the logits
  float mass;   // of the tokens, were that the row's highest
  float score;  // the leader's: its logit or, in a draw, nearly what noise makes of that
  int leader;   // its token or, in a draw, the bits of its logit
};

struct SampleParams {
  InputRows logits;
  int* tokens;
  int rows;
  Positions positions;
  RowFloats temperatures;  // `all` is its inverse, or 0 for the argmax
  Indices top_ks;
  int top_k;  // 0 for all
  RowFloats top_ps;
  RowFloats min_ps;
  Indices seeds;
  long long seed;
  Indices forced;

  InputRows mask;
  InputRows counts;
  RowFloats repetition_penalties;
  RowFloats presence_penalties;
  RowFloats frequency_penalties;

  float* log_probs;
  OutputRows top_tokens;
  OutputRows top_log_probs;
  int top_count;

  Group* groups;      // a warp's worth for each part of each row
  Group* raw_groups;  // the same of the logits as they came, if log-probabilities are wanted
};

}  // namespace kjit::device
