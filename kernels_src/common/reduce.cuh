// Sums in one fixed order: the upper half of the terms is added to the lower half, until one is left.
// A row that is dealt out in turn to any power of two of threads therefore sums to the same bits.
#pragma once

#include "types.cuh"

namespace kjit::device {

template <int N, int Half = ceil_pow2(N) / 2>
float halving_sum(Array<float, N> terms) {
  if constexpr (Half == 0) {
    return terms[0];
  } else {
#pragma unroll
    for (int i = 0; i < Half; ++i) {
      if (i + Half < N) terms[i] = __fadd_rn(terms[i], terms[i + Half]);
    }
    return halving_sum<N, Half / 2>(terms);
  }
}

struct Plus {
  float operator()(float a, float b) const { return __fadd_rn(a, b); }
  u64 operator()(u64 a, u64 b) const { return a + b; }
};

struct Larger {
  template <class T>
  T operator()(T a, T b) const {
    return max(a, b);
  }
};

/// Combines the values of every `Stride`th thread in each run of `Lanes`, and gives all of them the result.
template <int Stride, int Lanes, class T, class Combine>
T across_lanes(T value, const Combine& combine) {
#pragma unroll
  for (int half = Lanes / 2; half >= Stride; half /= 2)
    value = combine(value, __shfl_xor_sync(all_lanes, value, half));
  return value;
}

/// The sum of the values of a warp's lanes, up to and with this one.
template <class T>
T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const T earlier = __shfl_up_sync(all_lanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

inline void sync_block() { __syncthreads(); }

/// The sum over each group of `Threads` neighbouring threads, given to all of them. The whole warp must call
/// it. For groups wider than a warp all that `sync` meets must, and `scratch` is a shared float for each.
template <int Threads>
float group_sum(float value, float* scratch = nullptr, void (*sync)() = sync_block) {
  static_assert(Threads == ceil_pow2(Threads));
  if constexpr (Threads > warp_size) {
    scratch[threadIdx.x] = value;
    sync();
    const float* column = scratch + threadIdx.x / Threads * Threads + lane_index();
    Array<float, Threads / warp_size> terms;
#pragma unroll
    for (int warp = 0; warp < terms.size; ++warp) terms[warp] = column[warp * warp_size];
    value = halving_sum(terms);
  }
  return across_lanes<1, smaller(Threads, warp_size)>(value, Plus{});
}

}  // namespace kjit::device
