#pragma once

#include "../matrix/features.cuh"
#include "quant_linear_params.h"
#include "unpack.cuh"

namespace kjit::device {

/// The scales that wait until the sums are done, if there are no groups: a row's, and a rounded token's. FP4
/// has groups, and still needs some.
template <class Config, int MaxWidth>
class LateScales {
  KJIT_CONSTANT bool fp4 = is_fp4(type_of<Config>);
  KJIT_CONSTANT bool by_row = Config::group_size == 0 || type_of<Config> == WeightType::nvfp4;

  using Scale = Either<fp4, float, typename Config::Scale>;
  using Writer = FeatureWriter<Config>;

  // The threads that write the same tokens each fetch a few of their scales.
  KJIT_CONSTANT int sharing = group_threads / Writer::tokens_at_once;

 public:
  template <class ScaleOfColumn>
  LateScales(const PackedOperand& weight, int weight_tile, const ScaleOfColumn& scale_of) {
    if constexpr (by_row) {
      const int offset = fp4 ? layout_of<Config>().own_scales_offset(weight.inputs) : 0;
#pragma unroll
      for (int half = 0; half < features_.size; ++half)
        features_[half] = Four<Scale>::at(weight.scales + weight_tile * weight.scales_stride + offset,
                                          half * Writer::features + Writer::row());
#pragma unroll
      for (int i = 0; Config::rounded && i < tokens_.size; ++i) {
        const int turn = i * sharing + threadIdx.x % sharing;
        tokens_[i] = scale_of(Writer::column() + turn * Writer::tokens_at_once);
      }
    }
  }

  Four<float> operator()(Four<float> sums, int turn, int half) const {
#pragma unroll
    for (int i = 0; fp4 && i < 4; ++i) sums.elements[i] *= float{fp4_sum_factor};
    if constexpr (by_row) {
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
  static_assert(!by_row || MaxWidth <= 2 * group_threads);
};

}  // namespace kjit::device
