// Sums and weighted counts by a block of `cutoff_threads`. All of its threads must make each call.
#pragma once

#include "../common/reduce.cuh"
#include "sample_params.h"

namespace kjit::device {

/// Combines every thread's value, and gives all of them the result.
template <class T, class Combine>
T across_block(T value, const Combine& combine) {
  static_assert(cutoff_threads == warp_size * warp_size);
  __shared__ T of_warps[warp_size];
  value = across_lanes<1, warp_size>(value, combine);
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / warp_size] = value;
  __syncthreads();
  return across_lanes<1, warp_size>(of_warps[lane_index()], combine);
}

/// It lives in shared memory.
class Histogram {
 public:
  struct Crossing {
    u32 bin;
    u64 left;  // of the goal, after the bins before it
  };

  /// Shared memory adds 32 bits at once; 64 take a loop, which is slow on a crowded bin.
  void add(u32 bin, u64 weight) {
    const u32 low = weight;
    const u32 high = (weight >> 32) + (atomicAdd(&low_[bin], low) > ~low);
    if (high != 0) atomicAdd(&high_[bin], high);
  }

  /// Empties the bins, lets `fill` add to them, and finds the first at which their sum reaches `goal`, or
  /// else the last.
  template <class Fill>
  Crossing first_reaching(u64 goal, const Fill& fill) {
    constexpr int own_bins = rank_bins / cutoff_threads;
    const u32 first = threadIdx.x * own_bins;
#pragma unroll
    for (int i = 0; i < own_bins; ++i) low_[first + i] = high_[first + i] = 0;
    __syncthreads();
    fill();
    __syncthreads();
    u64 own = 0;
#pragma unroll
    for (int i = 0; i < own_bins; ++i) own += (*this)[first + i];
    const u64 before = sum_before(own);
    if (before < goal && (goal <= before + own || threadIdx.x == cutoff_threads - 1)) {
      Crossing at{first, goal - before};
      while (at.left > (*this)[at.bin] && at.bin < rank_bins - 1) at.left -= (*this)[at.bin++];
      crossing_ = at;
    }
    __syncthreads();
    return crossing_;
  }

 private:
  u64 operator[](u32 bin) const { return u64{high_[bin]} << 32 | low_[bin]; }

  /// Of the values of the threads before this one.
  u64 sum_before(u64 own) {
    const int warp = threadIdx.x / warp_size;
    const u64 in_warp = running_sum(own);
    if (lane_index() == warp_size - 1) of_warps_[warp] = in_warp;
    __syncthreads();
    return across_lanes<1, warp_size>(lane_index() < warp ? of_warps_[lane_index()] : 0, Plus{}) + in_warp -
           own;
  }

  alignas(16) u32 low_[rank_bins];
  u32 high_[rank_bins];
  u64 of_warps_[warp_size];
  Crossing crossing_;
};

}  // namespace kjit::device
