// The end of a linear layer: bias, SwiGLU and residual in f32, and then the one rounding.
#pragma once

#include "pipeline.cuh"

namespace kjit::device {

/// Four neighbouring features of one token.
template <class T>
struct alignas(4 * sizeof(T)) Four {
  static Four round(const Array<float, 4>& values) {
    Four four;
    if constexpr (same_type<T, float>) {
      four = {values[0], values[1], values[2], values[3]};
    } else {
      reinterpret_cast<uint2&>(four) = {pack_pair<T>(values[0], values[1]),
                                        pack_pair<T>(values[2], values[3])};
    }
    return four;
  }

  static Four at(const void* base, i64 index) {
    return *reinterpret_cast<const Four*>(static_cast<const T*>(base) + index);
  }

  float operator[](int index) const { return to_float(elements[index]); }

  T elements[4];
};

inline float silu(float value) { return __fdividef(value, 1.0F + __expf(-value)); }

/// Each thread of a group keeps to four features, and takes every few tokens.
template <class Config>
class FeatureWriter {
  using T = typename Config::Element;
  using Output = typename Config::Output;

  KJIT_CONSTANT int features = Config::swiglu ? group_rows / 2 : group_rows;
  KJIT_CONSTANT int tokens_at_once = group_threads / (features / 4);
  KJIT_CONSTANT int rounds = pass_columns / tokens_at_once;

 public:
  /// Made before the product, which then hides the loading of the bias.
  FeatureWriter(const void* bias, int all_features, int first_feature)
      : feature_{first_feature + row()}, present_{feature_ < all_features} {
    if (!Config::bias || !present_) return;
    bias_ = Four<T>::at(bias, feature_);
    if constexpr (Config::swiglu) up_bias_ = Four<T>::at(bias, all_features + feature_);
  }

  template <class Params>
  void write(const Pass& pass, int first_token, int tokens, const Params& p) const {
    if (!present_) return;
    const int first = pass.columns.begin + threadIdx.x % group_threads / (features / 4);
    const int end = min(pass.columns.end, tokens - first_token);
    // All loads come first, since y may be the residual and no load can then pass a store.
    Array<Four<T>, rounds> residual;
#pragma unroll
    for (int i = 0; i < rounds; ++i) {
      const int column = first + i * tokens_at_once;
      if (Config::residual && column < end)
        residual[i] = Four<T>::at(p.residual, (first_token + column) * p.residual_stride + feature_);
    }
#pragma unroll
    for (int i = 0; i < rounds; ++i) {
      const int column = first + i * tokens_at_once;
      const auto y = Four<Output>::round(finish(pass.column(column), residual[i]));
      if (column < end)
        *reinterpret_cast<Four<Output>*>(static_cast<Output*>(p.y) + (first_token + column) * p.y_stride +
                                         feature_) = y;
    }
  }

 private:
  static int row() { return threadIdx.x % (features / 4) * 4; }

  Array<float, 4> finish(const float* sums, const Four<T>& residual) const {
    const auto own = Four<float>::at(sums, row());
    const auto up = Config::swiglu ? Four<float>::at(sums, features + row()) : own;
    Array<float, 4> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = Config::bias ? own[i] + bias_[i] : own[i];
      if constexpr (Config::swiglu)
        values[i] = silu(values[i]) * (Config::bias ? up[i] + up_bias_[i] : up[i]);
      if constexpr (Config::residual) values[i] += residual[i];
    }
    return values;
  }

  int feature_;
  bool present_;
  Four<T> bias_{};
  Four<T> up_bias_{};
};

}  // namespace kjit::device
