// The gated delta rule: token by token for a few, and in chunks on tensor cores for more.

#include "../common/dependent_launch.cuh"
#include "../delta/prepare.cuh"
#include "../delta/scan.cuh"

namespace kjit::device {

/// A warp keeps eight columns of a state in registers. Each pair of threads has a sixteenth of the rows.
template <class Config>
class DeltaSteps {
  KJIT_CONSTANT int rows = Config::key_dim / 16;
  KJIT_CONSTANT int strips = Config::value_dim / delta_step_columns;

  struct alignas(16) Four : Array<float, 4> {};

 public:
  explicit DeltaSteps(const DeltaRuleParams& p) : p_{p} {}

  void run() {
#pragma unroll
    for (int r = 0; r < rows; ++r) prefetch_into_l2(&stored(r));
    prefetch_into_l2((threadIdx.x == 0 ? p_.a_log : p_.dt_bias) + head_);
    wait_for_previous_kernel();
#pragma unroll
    for (int r = 0; r < rows; ++r) state_[r] = stored(r);
#pragma unroll 1
    for (int token = 0; token < p_.tokens; ++token) step(token);
#pragma unroll
    for (int r = 0; r < rows; ++r) stored(r) = state_[r];
  }

 private:
  static int row(int index) { return index * 16 + threadIdx.x / 2; }
  Four& stored(int index) const {
    return *reinterpret_cast<Four*>(p_.state.row<float>(head_, row(index)) + column_);
  }

  static float over_rows(float value) {
#pragma unroll
    for (int half = warp_size / 2; half > 1; half /= 2) value += __shfl_xor_sync(all_lanes, value, half);
    return value;
  }

  template <class Left, class Right>
  static float dot(const Left& left, const Right& right) {
    float sum = 0;
#pragma unroll
    for (int r = 0; r < rows; ++r) sum += left[r] * right(r);
    return over_rows(sum);
  }

  /// In one pass over the old state: e = β (v - α Sᵀk), and o = α Sᵀq + (k·q) e.
  void step(int token) {
    Array<float, rows> key;
    Array<float, rows> query;
    Array<float, 4> values;
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      key[r] = to_float(p_.key.row<const bf16>(token, key_head_of<Config>(head_))[row(r)]);
      query[r] = to_float(p_.query.row<const bf16>(token, key_head_of<Config>(head_))[row(r)]);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) values[c] = to_float(p_.value.row<const bf16>(token, head_)[column_ + c]);
    const Gates gates = Gates::of(p_, token, head_);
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
    if (threadIdx.x >= 2) return;
    *reinterpret_cast<uint2*>(p_.output.row<bf16>(token, head_) + column_) = {
        pack_pair<bf16>(outputs[0], outputs[1]), pack_pair<bf16>(outputs[2], outputs[3])};
  }

  const DeltaRuleParams& p_;
  int head_ = blockIdx.x / strips;
  int column_ = blockIdx.x % strips * delta_step_columns + threadIdx.x % 2 * 4;
  Array<Four, rows> state_;
};

extern "C" __global__ void __launch_bounds__(warp_size)
    delta_rule(const __grid_constant__ DeltaRuleParams p) {
  allow_next_kernel();
  DeltaSteps<Config>{p}.run();
}

extern "C" __global__ void __launch_bounds__(warp_size)
    delta_rule_prepare(const __grid_constant__ DeltaRuleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  ChunkPreparer<Config>::run(p, blockIdx.x / Config::value_heads, blockIdx.x % Config::value_heads);
}

extern "C" __global__ void __launch_bounds__(Config::warps* warp_size)
    delta_rule_scan(const __grid_constant__ DeltaRuleParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  ChunkScan<Config>{p}.run();
}

}  // namespace kjit::device
