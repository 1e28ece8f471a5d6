// The gated delta rule for one token.
#pragma once

#include "../common/dependent_launch.cuh"
#include "../common/four.cuh"
#include "../common/reduce.cuh"
#include "gates.cuh"

namespace kjit::device {

/// Eight columns of a state, in a warp's registers. Each pair of threads has a sixteenth of the rows.
template <class Config>
class StateStrip {
  KJIT_CONSTANT int rows = Config::key_dim / 16;

 public:
  KJIT_CONSTANT int per_head = Config::value_dim / delta_step_columns;

  StateStrip(float* first, i64 row_stride) : own_{first + own_column()}, row_stride_{row_stride} {}

  void prefetch() const {
#pragma unroll
    for (int r = 0; r < rows; ++r) prefetch_into_l2(stored(r));
  }

  /// As a stream, since the state is not used again for a whole step.
  void load() {
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      const float4 four = __ldcs(stored(r));
      state_[r] = {four.x, four.y, four.z, four.w};
    }
  }

  void store() const {
#pragma unroll
    for (int r = 0; r < rows; ++r)
      __stcs(stored(r), float4{state_[r][0], state_[r][1], state_[r][2], state_[r][3]});
  }

  /// In one pass over the old state: e = β (v - α Sᵀk), and o = α Sᵀq + (k·q) e. Even threads get the first
  /// four of o, and odd ones the rest.
  Four<bf16> step(const bf16* whole_query, const bf16* whole_key, const bf16* eight_values, Gates gates) {
    Array<float, rows> key;
    Array<float, rows> query;
    Array<float, 4> values;
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      key[r] = to_float(whole_key[row(r)]);
      query[r] = to_float(whole_query[row(r)]);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) values[c] = to_float(eight_values[own_column() + c]);
    const float decay = expf(gates.log_decay);
    const float key_scale = key_factor(dot(key, [&](int r) { return key[r]; }));
    const float query_scale = query_factor<Config>(dot(query, [&](int r) { return query[r]; }));
    const float overlap = dot(key, [&](int r) { return query[r]; });

    Array<float, 4> outputs;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto state = [&](int r) { return state_[r][c]; };
      const float recalled = decay * key_scale * dot(key, state);
      const float written = gates.beta * (values[c] - recalled) * key_scale;
      outputs[c] = query_scale * (decay * dot(query, state) + overlap * written);
#pragma unroll
      for (int r = 0; r < rows; ++r) state_[r][c] = decay * state_[r][c] + key[r] * written;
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
    for (int r = 0; r < rows; ++r) sum += left[r] * right(r);
    return across_lanes<2, warp_size>(sum, Plus{});
  }

  float* own_;
  i64 row_stride_;
  Array<Array<float, 4>, rows> state_;
};

}  // namespace kjit::device
