// Each thread takes eight channels of a strip of tokens.

#include "../common/activation.cuh"
#include "../common/chunk.cuh"
#include "../common/dependent_launch.cuh"
#include "causal_conv_params.h"

namespace kjit::device {

template <class Config>
void causal_conv(const CausalConvParams& p) {
  using T = typename Config::Element;
  constexpr int chunks = Config::channels / 8;
  constexpr int past = Config::width - 1;
  const i64 item = i64{blockIdx.x} * (Config::warps * warp_size) + threadIdx.x;
  const int channel = item % chunks * 8;
  const int first = item / chunks * conv_strip;
  const auto chunk_at = [](const T* place) { return *reinterpret_cast<const Chunk<T>*>(place); };
  const auto input = [&](int token) {
    const T* row = token < 0 ? p.state.row<T>(past + token, 0) : p.x.row<const T>(token, 0);
    return chunk_at(row + channel);
  };

  allow_next_kernel();
  if (first == 0) {
#pragma unroll
    for (int i = 0; i < Config::width; ++i) prefetch_into_l2(p.weight.row<const T>(i, 0) + channel);
#pragma unroll
    for (int i = 0; i < past; ++i) prefetch_into_l2(p.state.row<T>(i, 0) + channel);
  }
  wait_for_previous_kernel();
  if (first >= p.tokens) return;
  Array<Chunk<T>, Config::width> taps;
  Array<Chunk<T>, past + conv_strip> window;
  Array<Chunk<T>, past> latest;
#pragma unroll
  for (int i = 0; i < taps.size; ++i) taps[i] = chunk_at(p.weight.row<const T>(i, 0) + channel);
#pragma unroll
  for (int i = 0; i < window.size; ++i) window[i] = input(min(first - past + i, p.tokens - 1));
#pragma unroll
  for (int i = 0; i < past; ++i) {
    if (first == 0) latest[i] = input(p.tokens - past + i);
  }

#pragma unroll
  for (int t = 0; t < conv_strip; ++t) {
    if (first + t >= p.tokens) break;
    typename Chunk<T>::Floats y{};
#pragma unroll
    for (int c = 0; c < y.size; ++c) {
#pragma unroll
      for (int i = 0; i < taps.size; ++i) y[c] = __fmaf_rn(taps[i][c], window[t + i][c], y[c]);
      if constexpr (Config::silu) y[c] = silu(y[c]);
    }
    store_whole(p.y.row<T>(first + t, 0) + channel, Chunk<T>::round(y));
  }
#pragma unroll
  for (int i = 0; i < past; ++i) {
    if (first == 0) store_whole(p.state.row<T>(i, 0) + channel, latest[i]);
  }
}

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    causal_conv(const __grid_constant__ kjit::device::CausalConvParams params) {
  kjit::device::causal_conv<Config>(params);
}
