#pragma once

#include "chunk.cuh"

namespace kjit::device {

inline float not_a_number() { return __uint_as_float(0x7fc00000); }
inline float infinity() { return __uint_as_float(0x7f800000); }

/// Of this thread's part.
template <class T, int Width, int Threads>
bool is_finite(const RowSlice<T, Width, Threads>& x) {
  float zero = 0;
#pragma unroll
  for (int i = 0; i < x.count * Chunk<T>::size; ++i)
    zero = __fmaf_rn(x.chunks[i / Chunk<T>::size][i % Chunk<T>::size], 0, zero);
  return zero == 0;
}

}  // namespace kjit::device
