// A token and its score in one word, so that an argmax is a maximum.
#pragma once

#include "reduce.cuh"

namespace kjit::device {

KJIT_CONSTANT int no_token = -1;

/// Orders by score, and then puts the first token ahead. With NaN or minus infinity, it has no standing: 0.
inline u64 standing(float score, u32 token) {
  const u32 bits = __float_as_uint(score + 0.0F);
  return score >= -0x1.fffffep127F ? u64{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~token : 0;
}

/// `no_token` for no standing.
inline int token_of(u64 standing) { return ~static_cast<u32>(standing); }

inline u64 best_in_warp(u64 own) { return across_lanes<1, warp_size>(own, Larger{}); }

}  // namespace kjit::device
