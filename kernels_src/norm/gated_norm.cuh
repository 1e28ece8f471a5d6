// Up to a warp of threads hold a head in registers.

#include "../common/activation.cuh"
#include "../common/dependent_launch.cuh"
#include "../common/norm.cuh"
#include "gated_norm_params.h"

namespace kjit::device {

template <class Config>
void gated_norm(const GatedNormParams& p) {
  using T = typename Config::Element;
  constexpr int threads = Config::threads_per_row;
  using Slice = RowSlice<T, Config::head_dim, threads>;
  const int thread = threadIdx.x % threads;
  const i64 own_row = i64{blockIdx.x} * (Config::warps * warp_size / threads) + threadIdx.x / threads;
  const i64 row = min(own_row, p.rows - 1);  // the whole warp is needed for the sum
  const i64 token = row / Config::heads;
  const int head = row % Config::heads;

  allow_next_kernel();
  if (Config::normalize && own_row == 0) prefetch_into_l2(p.weight + thread * Config::head_dim / threads);
  wait_for_previous_kernel();
  Slice x = Slice::load(p.x.row<const T>(token, head), thread, true);
  const Slice gate = Slice::load(p.gate.row<const T>(token, head), thread, true);
  Array<typename Chunk<T>::Floats, Slice::count> factors;
  const float* weight = p.weight + (Config::gate_first ? head * Config::head_dim : 0);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8 * Slice::count; ++i) {
    const float value = gate.chunks[i / 8][i % 8];
    const float opening = Config::sigmoid ? sigmoid(value) : Config::gelu ? gelu_tanh(value) : silu(value);
    const int first = min((i / 8 * threads + thread) * 8, Config::head_dim - 8);
    factors[i / 8][i % 8] = Config::normalize ? opening * weight[first + i % 8] : opening;
    const float gated = opening * x.chunks[i / 8][i % 8];
    squares = fmaf(gated, gated, squares);
  }
  const float scale = Config::gate_first
                          ? inverse_rms_of<Config::head_dim>(group_sum<threads>(squares), Config::epsilon)
                      : Config::normalize ? inverse_rms(x, Config::epsilon)
                                          : 1;
#pragma unroll
  for (int c = 0; c < Slice::count; ++c) {
#pragma unroll
    for (int i = 0; i < 8; ++i) factors[c][i] *= x.chunks[c][i] * scale;
    x.chunks[c] = Chunk<T>::round(factors[c]);
  }
  if (own_row == row) x.store(p.y.row<T>(token, head), thread, true);
}

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    gated_norm(const __grid_constant__ kjit::device::GatedNormParams params) {
  kjit::device::gated_norm<Config>(params);
}
