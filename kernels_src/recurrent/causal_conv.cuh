// Each thread takes eight channels of a strip of tokens.

#include "../common/activation.cuh"
#include "../common/chunk.cuh"
#include "../common/dependent_launch.cuh"
#include "causal_conv_params.h"

namespace kjit::device {

struct ConvStrip {
  /// Every sequence has a first strip. Later ones start at least a strip apart, so each run of so many of the
  /// call's tokens has at most one, in the sequence of that run's first token.
  static ConvStrip numbered(const RecurrentBatch& batch, int index) {
    const Ragged& ragged = batch.ragged;
    if (index < ragged.sequences) return {batch[index], 0};
    const int token = (index - ragged.sequences + 1) * conv_strip;
    int found = 0;
#pragma unroll 1
    for (int count = ragged.sequences; count > 1; count -= count / 2)
      found += ragged.offsets[found + count / 2] < token ? count / 2 : 0;
    const RecurrentSequence sequence = batch[found];
    if (token <= sequence.tokens.begin) return {};
    return {sequence, round_up(token - sequence.tokens.begin, conv_strip)};
  }

  RecurrentSequence sequence;
  int first;  // of the sequence's tokens
};

template <class T>
struct ConvRows {
  T* operator[](int row) const { return first + row * stride; }

  T* first;
  i64 stride;
};

template <class Config>
void causal_conv(const CausalConvParams& p) {
  using T = typename Config::Element;
  constexpr int chunks = Config::channels / 8;
  constexpr int past = Config::width - 1;
  const i64 item = i64{blockIdx.x} * (Config::warps * warp_size) + threadIdx.x;
  const int channel = item % chunks * 8;
  allow_next_kernel();
  if (item < chunks) {
#pragma unroll
    for (int i = 0; i < Config::width; ++i) prefetch_into_l2(p.weight.row<const T>(i, 0) + channel);
  }
  if (p.batch.is_on_device()) wait_for_previous_kernel();
  const ConvStrip strip = ConvStrip::numbered(p.batch, item / chunks);
  const RecurrentSequence& sequence = strip.sequence;
  const int first = strip.first;
  const int tokens = sequence.tokens.size();
  if (first >= tokens) return;
  const ConvRows<const T> x{p.x.row<const T>(sequence.tokens.begin, 0) + channel, p.x.outer_stride};
  const ConvRows<T> state{p.batch.state_row<T>(sequence.slot, 0, 0) + channel, p.batch.state.outer_stride};
#pragma unroll
  for (int i = 0; i < past && first == 0; ++i) prefetch_into_l2(state[i]);
  wait_for_previous_kernel();

  const auto chunk_at = [](const T* place) { return *reinterpret_cast<const Chunk<T>*>(place); };
  const auto input = [&](int token) {
    const ConvRows<const T> rows{token < 0 ? state[past] : x.first, token < 0 ? state.stride : x.stride};
    return chunk_at(rows[token]);
  };
  Array<Chunk<T>, Config::width> taps;
  Array<Chunk<T>, past + conv_strip> window;
  Array<Chunk<T>, past> latest;
  const Chunk<T> bias = Config::bias ? chunk_at(static_cast<const T*>(p.bias) + channel) : Chunk<T>{};
#pragma unroll
  for (int i = 0; i < taps.size; ++i) taps[i] = chunk_at(p.weight.row<const T>(i, 0) + channel);
#pragma unroll
  for (int i = 0; i < window.size; ++i) window[i] = input(min(first - past + i, tokens - 1));
#pragma unroll
  for (int i = 0; i < past; ++i) {
    if (first == 0) latest[i] = input(sequence.kept - past + i);
  }

#pragma unroll
  for (int t = 0; t < conv_strip; ++t) {
    if (first + t >= tokens) break;
    typename Chunk<T>::Floats y{};
#pragma unroll
    for (int c = 0; c < y.size; ++c) {
      y[c] = bias[c];
#pragma unroll
      for (int i = 0; i < taps.size; ++i) y[c] = __fmaf_rn(taps[i][c], window[t + i][c], y[c]);
      if constexpr (Config::silu) y[c] = silu(y[c]);
    }
    store_whole(p.y.row<T>(sequence.tokens.begin + first + t, 0) + channel, Chunk<T>::round(y));
  }
#pragma unroll
  for (int i = 0; i < past; ++i) {
    if (first == 0) store_whole(state[i], latest[i]);
  }
  if (first != 0 || p.batch.snapshots.data == nullptr) return;
#pragma unroll 1
  for (int token = sequence.kept; token < tokens; ++token) {
    const int slot = p.batch.snapshot_of(sequence.tokens.begin + token);
#pragma unroll
    for (int i = 0; i < past; ++i) {
      latest[i] = i + 1 < past ? latest[smaller(i + 1, past - 1)] : chunk_at(x[token]);
      if (slot >= 0) store_whole(p.batch.state_row<T>(slot, i, 0) + channel, latest[i]);
    }
  }
}

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(Config::warps * 32)
    causal_conv(const __grid_constant__ kjit::device::CausalConvParams params) {
  kjit::device::causal_conv<Config>(params);
}
