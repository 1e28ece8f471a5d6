#pragma once

#include "../matrix/features.cuh"
#include "quant_linear_params.h"

namespace kjit::device {

/// The scales that wait until the sums are done, if there are no groups: a row's, and a rounded token's.
template <class Config, int MaxWidth>
class LateScales {
  using Scale = typename Config::Scale;
  using Writer = FeatureWriter<Config>;

  // The threads that write the same tokens each fetch a few of their scales.
  KJIT_CONSTANT int sharing = group_threads / Writer::tokens_at_once;

 public:
  template <class ScaleOfColumn>
  LateScales(const PackedOperand& weight, int weight_tile, const ScaleOfColumn& scale_of) {
    if constexpr (Config::group_size == 0) {
#pragma unroll
      for (int half = 0; half < features_.size; ++half)
        features_[half] = Four<Scale>::at(weight.scales + weight_tile * weight.scales_stride,
                                          half * Writer::features + Writer::row());
#pragma unroll
      for (int i = 0; Config::rounded && i < tokens_.size; ++i) {
        const int turn = i * sharing + threadIdx.x % sharing;
        tokens_[i] = scale_of(Writer::column() + turn * Writer::tokens_at_once);
      }
    }
  }

  Four<float> operator()(Four<float> sums, int turn, int half) const {
    if constexpr (Config::group_size == 0) {
      const float earlier = tokens_[0];
      const float later = tokens_[tokens_.size - 1];
      const float token =
          Config::rounded ? __shfl_sync(all_lanes, turn < sharing ? earlier : later, turn, sharing) : 1;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums.elements[i] = (Config::integer ? __float_as_int(sums[i]) : sums[i]) * token *
                           features_[half % features_.size][i];
    }
    return sums;
  }

 private:
  Array<Four<Scale>, group_rows / Writer::features> features_;
  Array<float, ceil_div(MaxWidth, group_threads)> tokens_;
  static_assert(Config::group_size != 0 || MaxWidth <= 2 * group_threads);
};

}  // namespace kjit::device
