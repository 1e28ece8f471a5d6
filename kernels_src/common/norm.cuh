// RMS normalisation of a row held in registers. Each rounding is spelt out, so that the compiler cannot
// contract it differently in different kernels.
#pragma once

#include "chunk.cuh"
#include "reduce.cuh"

namespace kjit::device {

template <int Width>
float inverse_rms_of(float squares, float epsilon) {
  return rsqrtf(__fmaf_rn(squares, 1.0F / Width, epsilon));
}

/// rsqrt(mean(x²) + epsilon). Called as `group_sum` is.
template <class T, int Width, int Threads>
float inverse_rms(const RowSlice<T, Width, Threads>& x, float epsilon, float* scratch = nullptr) {
  Array<float, RowSlice<T, Width, Threads>::count> squares{};
#pragma unroll
  for (int c = 0; c < squares.size; ++c) {
#pragma unroll
    for (int i = 0; i < Chunk<T>::size; ++i)
      squares[c] = __fmaf_rn(x.chunks[c][i], x.chunks[c][i], squares[c]);
  }
  return inverse_rms_of<Width>(group_sum<Threads>(halving_sum(squares), scratch), epsilon);
}

/// x * scale, rounded once.
template <class T>
Chunk<T> scaled(const Chunk<T>& x, float scale) {
  typename Chunk<T>::Floats y;
#pragma unroll
  for (int i = 0; i < y.size; ++i) y[i] = __fmul_rn(x[i], scale);
  return Chunk<T>::round(y);
}

/// x * scale * w, or x * scale * (1 + w).
template <bool OnePlus>
float weighted(float x, float scale, float w) {
  return __fmul_rn(__fmul_rn(x, scale), OnePlus ? __fadd_rn(1.0F, w) : w);
}

/// The same, rounded once.
template <bool OnePlus, class T>
Chunk<T> scaled(const Chunk<T>& x, float scale, const Chunk<T>& w) {
  typename Chunk<T>::Floats y;
#pragma unroll
  for (int i = 0; i < y.size; ++i) y[i] = weighted<OnePlus>(x[i], scale, w[i]);
  return Chunk<T>::round(y);
}

}  // namespace kjit::device
