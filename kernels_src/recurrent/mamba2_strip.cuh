// Mamba-2, a token at a time.
#pragma once

#include "../common/four.cuh"
#include "../common/reduce.cuh"
#include "mamba2_params.h"

namespace kjit::device {

/// A head's own numbers.
struct MambaHead {
  MambaHead(const float* a_log, const float* dt_biases, const float* d, int head)
      : rate{-expf(a_log[head])}, dt_bias{dt_biases[head]}, skip{d[head]} {}

  float time_of(bf16 dt) const {
    const float time = to_float(dt) + dt_bias;
    return time > 20 ? time : log1pf(expf(time));
  }

  float rate;
  float dt_bias;
  float skip;
};

/// Some rows of a head's state, in a warp's registers. A thread has four neighbours in each run of a row.
template <class Config>
class MambaStrip {
  KJIT_CONSTANT int fours = Config::state_dim / 4;
  KJIT_CONSTANT int runs = ceil_div(fours, warp_size);

 public:
  KJIT_CONSTANT int per_head = Config::head_dim / mamba_step_rows;

  struct Token {
    /// The strip's own x, and its group's b and c.
    Token(const bf16* its_x, const bf16* its_b, const bf16* its_c, bf16 its_dt)
        : x{Four<bf16>::at(its_x, 0), Four<bf16>::at(its_x, 4)}, dt{its_dt} {
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        if (!has(run)) continue;
        b[run] = Four<bf16>::at(its_b, column(run));
        c[run] = Four<bf16>::at(its_c, column(run));
      }
    }

    Array<Four<bf16>, 2> x;
    Array<Four<bf16>, runs> b{};
    Array<Four<bf16>, runs> c{};
    bf16 dt;
  };

  void load(const float* corner, i64 stride) {
#pragma unroll
    for (int i = 0; i < state_.size; ++i) {
      if (has(i % runs)) state_[i] = Four<float>::at(corner + i / runs * stride, column(i % runs));
    }
  }

  void store(float* corner, i64 stride) const {
#pragma unroll
    for (int i = 0; i < state_.size; ++i)
      state_[i].store_if(has(i % runs), corner + i / runs * stride + column(i % runs));
  }

  /// The first two lanes get the outputs.
  Four<bf16> step(const Token& token, const MambaHead& head) {
    const float time = head.time_of(token.dt);
    const float decay = expf(head.rate * time);
    Array<float, 4> own{};
#pragma unroll
    for (int row = 0; row < mamba_step_rows; ++row) {
      const float x = token.x[row / 4][row % 4];
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 4 * runs; ++i) {
        float& element = state_[row * runs + i / 4].elements[i % 4];
        element = fmaf(time * x, token.b[i / 4][i % 4], decay * element);
        sum = fmaf(element, token.c[i / 4][i % 4], sum);
      }
      sum = fmaf(head.skip, x, group_sum<warp_size>(sum));
      if (lane_index() == row / 4) own[row % 4] = sum;
    }
    return Four<bf16>::round(own);
  }

 private:
  static int column(int run) { return 4 * (run * warp_size + lane_index()); }
  static bool has(int run) { return fours % warp_size == 0 || column(run) < Config::state_dim; }

  Array<Four<float>, mamba_step_rows * runs> state_{};
};

}  // namespace kjit::device
