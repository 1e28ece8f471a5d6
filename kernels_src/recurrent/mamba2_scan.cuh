// Mamba-2, a chunk at a time on tensor cores. With l the running sum of a chunk's log decays:
//
//     y_t = exp(l_t) S c_t + Σ_{s ≤ t} exp(l_t - l_s) time_s (c_t · b_s) x_s + d x_t
//     S ← exp(l_last) S + Σ_s exp(l_last - l_s) time_s x_s b_sᵀ
//
// What is computed in f32 enters a product as two bf16, which add up.
#pragma once

#include "../common/shared_tile.cuh"
#include "mamba2_strip.cuh"

namespace kjit::device {

/// A warp keeps some rows of one head's state in its registers, and has those rows of yᵀ.
template <class Config>
class MambaScan {
  KJIT_CONSTANT int chunk = recurrent_chunk;
  KJIT_CONSTANT int dim = Config::state_dim;
  KJIT_CONSTANT int threads = Config::scan_warps * warp_size;
  KJIT_CONSTANT int block_rows = Config::scan_warps * mamba_scan_rows;

  using GroupTile = SharedTile<chunk, dim>;
  using RowTile = SharedTile<chunk, block_rows>;
  using ByToken = Array<MatrixC, chunk / 8>;

  struct Stage {
    explicit Stage(int index)
        : b{dynamic_shared_address() + index * (2 * GroupTile::bytes + RowTile::bytes)},
          c{b.address + GroupTile::bytes},
          x{c.address + GroupTile::bytes} {}

    GroupTile b;
    GroupTile c;
    RowTile x;
  };
  static_assert(2 * (2 * GroupTile::bytes + RowTile::bytes) == Config::shared_bytes);

  /// Each lane has its token's.
  struct Times {
    float own;
    float log_decay;  // since the chunk began
  };

 public:
  MambaScan(const Mamba2Params& p, Range tokens, int slot) : p_{p}, tokens_{tokens}, slot_{slot} {}

  void run() {
    bf16 dt = start_loading(tokens_.begin, Stage{0});
    for_each_pair([](float2& stored, float& low, float& high) {
      low = stored.x;
      high = stored.y;
    });
#pragma unroll 1
    for (int first = tokens_.begin, turn = 0; first < tokens_.end; first += chunk, turn ^= 1) {
      const float time = first + lane_index() < tokens_.end ? head_.time_of(dt) : 0;
      wait_for_copies<0>();
      __syncthreads();
      if (first + chunk < tokens_.end) dt = start_loading(first + chunk, Stage{turn ^ 1});
      take(Stage{turn}, {time, running_sum(head_.rate * time)}, first);
    }
    for_each_pair([](float2& stored, float low, float high) { stored = {low, high}; });
    __syncthreads();
  }

 private:
  static int head() { return blockIdx.x / (Config::head_dim / block_rows); }
  static int block_row() { return blockIdx.x % (Config::head_dim / block_rows) * block_rows; }
  static float of_token(float own, int token) { return __shfl_sync(all_lanes, own, token); }

  /// Of a fragment's element, by token.
  static int column_of(int fragment, int element) { return 8 * fragment + 2 * quad_lane() + element % 2; }

  static Array<u32, 2> in_two(float low, float high) {
    const u32 most = pack_pair<bf16>(low, high);
    return {most, pack_pair<bf16>(low - unpack_pair(most).x, high - unpack_pair(most).y)};
  }

  /// `value(i)` gives the elements of two neighbouring fragments.
  template <class Value>
  static Array<MatrixA, 2> operands_of(const Value& value) {
    Array<MatrixA, 2> both;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto two = in_two(value(2 * i), value(2 * i + 1));
      both[0][i] = two[0];
      both[1][i] = two[1];
    }
    return both;
  }

  template <class Visit>
  void for_each_pair(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < 2 * state_.size; ++i) {
      float* row = p_.batch.state_row<float>(slot_, head(), block_row() + own_row_ + i % 2 * 8 + quad());
      visit(*reinterpret_cast<float2*>(row + column_of(i / 2, 0)), state_[i / 2][i % 2 * 2],
            state_[i / 2][i % 2 * 2 + 1]);
    }
  }

  /// Gives the lane's dt.
  bf16 start_loading(int first, const Stage& stage) const {
    const int group = head() / (Config::heads / Config::groups);
    const int count = tokens_.end - first;
    stage.b.template load<threads>(p_.b.row<const bf16>(first, group), p_.b.outer_stride, count);
    stage.c.template load<threads>(p_.c.row<const bf16>(first, group), p_.c.outer_stride, count);
    stage.x.template load<threads>(p_.x.row<const bf16>(first, head()) + block_row(), p_.x.outer_stride,
                                   count);
    commit_copies();
    return p_.dt.row<const bf16>(first + min(lane_index(), count - 1), 0)[head()];
  }

  void take(const Stage& stage, Times times, int first) {
    Array<MatrixA, chunk / 16> x;
#pragma unroll
    for (int i = 0; i < x.size; ++i) {
      const MatrixA blocks = stage.x.template square<true>(16 * i, own_row_);
      x[i] = {blocks[0], blocks[2], blocks[1], blocks[3]};
    }
    const auto x_at = [&](int fragment, int element) {
      const float2 pair = unpack_pair(x[fragment / 2][fragment % 2 * 2 + element / 2]);
      return element % 2 == 0 ? pair.x : pair.y;
    };

    ByToken y = recall(stage);
    const float fading = expf(times.log_decay);
#pragma unroll
    for (int i = 0; i < 4 * y.size; ++i)
      y[i / 4][i % 4] =
          fmaf(y[i / 4][i % 4], of_token(fading, column_of(i / 4, i)), head_.skip * x_at(i / 4, i % 4));
    add_own_tokens(y, stage, x, times);
    store(y, first);

    const float weight = times.own * expf(of_token(times.log_decay, chunk - 1) - times.log_decay);
    const float kept = of_token(fading, chunk - 1);
#pragma unroll
    for (int i = 0; i < 4 * state_.size; ++i) state_[i / 4][i % 4] *= kept;
#pragma unroll
    for (int k = 0; k < x.size; ++k) {
      const auto written = operands_of(
          [&](int i) { return x_at(2 * k + i / 4, i % 4) * of_token(weight, column_of(2 * k + i / 4, i)); });
#pragma unroll
      for (int n = 0; n < dim / 16; ++n) {
        const auto b = stage.b.by_columns(16 * k, 16 * n);
        for (const MatrixA& part : written.values) multiply_add<bf16>(&state_[2 * n], part, b);
      }
    }
  }

  /// S cᵀ
  ByToken recall(const Stage& stage) const {
    ByToken y{};
#pragma unroll
    for (int k = 0; k < dim / 16; ++k) {
      const auto state = operands_of([&](int i) { return state_[2 * k + i / 4][i % 4]; });
#pragma unroll
      for (int t = 0; t < chunk / 16; ++t) {
        const auto c = stage.c.by_rows(16 * t, 16 * k);
        for (const MatrixA& part : state.values) multiply_add<bf16>(&y[2 * t], part, c);
      }
    }
    return y;
  }

  static void add_own_tokens(ByToken& y, const Stage& stage, const Array<MatrixA, chunk / 16>& x,
                             Times times) {
#pragma unroll
    for (int t = 0; t < chunk / 16; ++t) {
      ByToken scores{};  // with a row for each of these 16 tokens
#pragma unroll
      for (int k = 0; k < dim / 16; ++k) {
        const MatrixA c = stage.c.square(16 * t, 16 * k);
#pragma unroll
        for (int s = 0; s <= t; ++s) multiply_add<bf16>(&scores[2 * s], c, stage.b.by_rows(16 * s, 16 * k));
      }
#pragma unroll
      for (int s = 0; s <= t; ++s) {
        const auto mix = operands_of([&](int i) {
          const int reader = 16 * t + i % 4 / 2 * 8 + quad();
          const int writer = column_of(2 * s + i / 4, i);
          const float since = of_token(times.log_decay, reader) - of_token(times.log_decay, writer);
          const float weight = scores[2 * s + i / 4][i % 4] * of_token(times.own, writer) * __expf(since);
          return writer <= reader ? weight : 0;
        });
        for (const MatrixA& part : mix.values)
          multiply_add<bf16>(&y[2 * t], x[s], {MatrixB{part[0], part[2]}, MatrixB{part[1], part[3]}});
      }
    }
  }

  void store(const ByToken& y, int first) const {
#pragma unroll
    for (int i = 0; i < 2 * y.size; ++i) {
      const u32 pair = transpose_block(pack_pair<bf16>(y[i / 2][i % 2 * 2], y[i / 2][i % 2 * 2 + 1]));
      const int token = first + i / 2 * 8 + quad();
      if (token < tokens_.end)
        *reinterpret_cast<u32*>(p_.y.row<bf16>(token, head()) + block_row() + own_row_ +
                                column_of(i % 2, 0)) = pair;
    }
  }

  const Mamba2Params& p_;
  Range tokens_;
  int slot_;
  int own_row_ = warp_index() * mamba_scan_rows;  // a shuffle, which only whole warps can do
  MambaHead head_{p_.a_log, p_.dt_bias, p_.d, head()};
  Array<MatrixC, dim / 8> state_;
};

}  // namespace kjit::device
