// The gated delta rule for one token.
#pragma once

#include "../common/async_copy.cuh"
#include "../common/dependent_launch.cuh"
#include "../common/four.cuh"
#include "../common/reduce.cuh"
#include "gates.cuh"

namespace kjit::device {

/// Eight columns of a state, in a warp's registers. Each pair of threads has a sixteenth of the rows.
template <class Config, bool InGlobalMemory = true>
class StateStrip {
  KJIT_CONSTANT int rows = Config::key_dim / 16;

 public:
  KJIT_CONSTANT int per_head = Config::value_dim / delta_step_columns;

  /// A thread's share of a token.
  struct Token {
    Token(const bf16* whole_query, const bf16* whole_key, const bf16* eight_values) {
#pragma unroll
      for (int r = 0; r < rows; ++r) {
        key[r] = to_float(whole_key[row(r)]);
        query[r] = to_float(whole_query[row(r)]);
      }
#pragma unroll
      for (int c = 0; c < 4; ++c) values[c] = to_float(eight_values[own_column() + c]);
    }

    Array<float, rows> key;
    Array<float, rows> query;
    Array<float, 4> values;
  };

  StateStrip(float* first, i64 row_stride) : own_{first + own_column()}, row_stride_{row_stride} {}

  /// Where it is stored from now on.
  void move_to(float* first) { own_ = first + own_column(); }

  void prefetch() const {
#pragma unroll
    for (int r = 0; r < rows; ++r) prefetch_into_l2(stored(r));
  }

  /// As a stream, since the state is not used again for a whole step.
  void load() {
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      const float4 four = InGlobalMemory ? __ldcs(stored(r)) : *stored(r);
      state_[r] = {four.x, four.y, four.z, four.w};
    }
  }

  void store() const {
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      const float4 four{state_[r][0], state_[r][1], state_[r][2], state_[r][3]};
      if constexpr (InGlobalMemory) {
        __stcs(stored(r), four);
      } else {
        *stored(r) = four;
      }
    }
  }

  /// In one pass over the old state: e = β (v - α Sᵀk), and o = α Sᵀq + (k·q) e. Even threads get the first
  /// four of o, and odd ones the rest. Fused products are spelt out, since two kernels must agree on them.
  Four<bf16> step(const Token& token, Gates gates) {
    const auto& key = token.key;
    const auto& query = token.query;
    const float decay = expf(gates.log_decay);
    const float key_scale = key_factor(dot(key, [&](int r) { return key[r]; }));
    const float query_scale = query_factor<Config>(dot(query, [&](int r) { return query[r]; }));
    const float overlap = dot(key, [&](int r) { return query[r]; });

    Array<float, 4> outputs;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto state = [&](int r) { return state_[r][c]; };
      const float missed = fmaf(-decay * key_scale, dot(key, state), token.values[c]);
      const float written = gates.beta * missed * key_scale;
      outputs[c] = query_scale * fmaf(decay, dot(query, state), overlap * written);
#pragma unroll
      for (int r = 0; r < rows; ++r) state_[r][c] = fmaf(decay, state_[r][c], key[r] * written);
    }
    return Four<bf16>::round(outputs);
  }

 private:
  static int own_column() { return threadIdx.x % 2 * 4; }
  static int row(int index) { return index * 16 + threadIdx.x % warp_size / 2; }
  float4* stored(int index) const { return reinterpret_cast<float4*>(own_ + row(index) * row_stride_); }

  template <class Left, class Right>
  static float dot(const Left& left, const Right& right) {
    float sum = 0;
#pragma unroll
    for (int r = 0; r < rows; ++r) sum = fmaf(left[r], right(r), sum);
    return across_lanes<2, warp_size>(sum, Plus{});
  }

  float* own_;
  i64 row_stride_;
  Array<Array<float, 4>, rows> state_;
};

/// A block's strips, by way of shared memory. Global memory then sees whole lines, and L1 holds none up.
template <class Config>
class StripsOfBlock {
  KJIT_CONSTANT int columns = Config::strips * delta_step_columns;
  KJIT_CONSTANT int pitch = columns + delta_step_columns;  // spreads four rows of a strip over all banks

 public:
  StripsOfBlock(float* first, i64 row_stride) : first_{first}, row_stride_{row_stride} {}

  static StateStrip<Config, false> own() { return {tile() + warp_index() * delta_step_columns, pitch}; }

  void start_loading() const {
    for_each_four([](float* staged, float* stored) { copy_async<16>(shared_address(staged), stored, true); });
    commit_copies();
  }

  void finish_loading() const {
    wait_for_copies<0>();
    __syncthreads();
  }

  void store() const {
    __syncthreads();
    for_each_four([](float* staged, float* stored) {
      __stcs(reinterpret_cast<float4*>(stored), *reinterpret_cast<const float4*>(staged));
    });
  }

 private:
  static float* tile() {
    __shared__ __align__(16) float values[Config::key_dim * pitch];
    return values;
  }

  template <class Visit>
  void for_each_four(const Visit& visit) const {
    const int column = threadIdx.x % (columns / 4) * 4;
#pragma unroll 1
    for (int row = threadIdx.x / (columns / 4); row < Config::key_dim; row += 16)
      visit(tile() + row * pitch + column, first_ + row * row_stride_ + column);
  }

  float* first_;
  i64 row_stride_;
};

}  // namespace kjit::device
