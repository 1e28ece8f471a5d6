// What both forms of the delta rule make of a token before it meets the state.
#pragma once

#include "../common/types.cuh"
#include "delta_rule_params.h"

namespace kjit::device {

struct Gates {
  static Gates of(bf16 a, bf16 b, float a_log, float dt_bias) {
    const float time = to_float(a) + dt_bias;
    return {-expf(a_log) * (time > 20 ? time : log1pf(expf(time))), __fdividef(1, 1 + expf(-to_float(b)))};
  }

  static Gates of(const DeltaRuleParams& p, int token, int head) {
    return of(p.a.row<const bf16>(token, 0)[head], p.b.row<const bf16>(token, 0)[head], p.a_log[head],
              p.dt_bias[head]);
  }

  float log_decay;
  float beta;
};

template <class Config>
constexpr int key_head_of(int value_head) {
  return value_head / (Config::value_heads / Config::key_heads);
}

// Queries and keys are multiplied as they came, and these factors normalise the products.
inline float key_factor(float squares) { return rsqrtf(squares + 1e-6F); }

template <class Config>
float query_factor(float squares) {
  return key_factor(squares) * Config::query_scale;
}

}  // namespace kjit::device
