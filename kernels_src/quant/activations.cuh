// Rounds a row of x to integers, on a scale that takes its largest magnitude to the largest integer.
#pragma once

#include "../common/dependent_launch.cuh"
#include "../common/types.cuh"
#include "quant_linear_params.h"

namespace kjit::device {

/// The bits of a row's largest magnitude, in every thread of the block. As integers, NaN is the largest.
inline u16 largest_magnitude(const uint4* row, int chunks) {
  __shared__ u32 of_warps[max_quantize_threads / warp_size];
  u32 pair = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < chunks; i += blockDim.x) {
    const uint4 chunk = row[i];
    const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    for (const u32 word : words) pair = __vmaxu2(pair, word & 0x7fff7fff);
  }
  of_warps[threadIdx.x / warp_size] = __reduce_max_sync(all_lanes, max(pair >> 16, pair & 0xffff));
  __syncthreads();
  const int lane = lane_index();
  return __reduce_max_sync(all_lanes, lane < blockDim.x / warp_size ? of_warps[lane] : 0);
}

template <class Config>
void quantize_row(const QuantizeParams& p) {
  using T = typename Config::Element;
  struct alignas(16) Values {
    T at[quantize_piece];
  };
  struct alignas(16) Integers {
    u32 words[quantize_piece / 4];
  };
  constexpr float most = Config::largest_activation;
  constexpr float largest_float = 0x1.fffffep127F;
  constexpr float rounder = 0x1.8p23F;  // added to a float, it leaves the nearest integer in the lowest bits

  wait_for_previous_kernel();
  allow_next_kernel();
  const T* row = static_cast<const T*>(p.x) + blockIdx.x * p.stride;
  const float largest = to_float(T{largest_magnitude(reinterpret_cast<const uint4*>(row), p.inputs / 8)});
  const float factor = fminf(__fdiv_rn(most, largest), largest_float);
  if (threadIdx.x == 0) p.scales[blockIdx.x] = __fdiv_rn(largest, most);

  const int pieces = p.inputs / quantize_piece;
  for (int piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
    const Values values = reinterpret_cast<const Values*>(row)[piece];
    const auto rounded = [&](int place) {
      return __float_as_uint(
          __fmaf_rn(to_float(values.at[input_at(place, Config::sparse)]), factor, rounder));
    };
    Integers integers;
#pragma unroll
    for (int i = 0; i < quantize_piece; i += 4) {
      integers.words[i / 4] = __byte_perm(__byte_perm(rounded(i), rounded(i + 1), 0x40),
                                          __byte_perm(rounded(i + 2), rounded(i + 3), 0x40), 0x5410);
    }
    static_cast<Integers*>(p.integers)[i64{blockIdx.x} * pieces + piece] = integers;
  }
}

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(kjit::device::max_quantize_threads)
    quantize_rows(const __grid_constant__ kjit::device::QuantizeParams params) {
  kjit::device::quantize_row<Config>(params);
}
