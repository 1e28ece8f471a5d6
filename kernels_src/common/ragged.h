// Sequences whose tokens lie end to end, for both the host compiler and NVRTC.
#pragma once

#include "views.h"

namespace kjit::device {

struct Range {
  int begin;
  int end;

  constexpr int size() const { return end - begin; }
  constexpr bool holds(int index) const { return begin <= index && index < end; }
};

constexpr int clamped(long long value, int least, int most) {
  return value < least ? least : value > most ? most : static_cast<int>(value);
}

struct Ragged {
  /// Whatever the offsets hold, these are inside the tensors. With no offsets, one sequence has them all.
  constexpr Range tokens_of(int sequence) const {
    if (offsets.data == nullptr) return {0, tokens};
    const int begin = clamped(offsets[sequence], 0, tokens);
    return {begin, clamped(offsets[sequence + 1], begin, tokens)};
  }

  Indices offsets;
  int sequences;
  int tokens;
};

}  // namespace kjit::device
