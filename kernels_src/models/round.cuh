// Rounds a matrix to nearest as it is loaded.

#include "../common/reduce.cuh"
#include "../common/rounding.cuh"
#include "../quant/format.h"

using namespace kjit::device;

/// A warp for each group of a row's neighbouring weights. The scales are exact in bf16.
extern "C" __global__ void round_groups(const bf16* weights, i64 rows, int groups, int size, bool transposed,
                                        WeightType type, i8* numbers, float* scales) {
  const i64 group = (i64{blockIdx.x} * blockDim.x + threadIdx.x) / warp_size;
  if (group >= rows * groups) return;
  const auto weight = [&](int i) {
    return to_float(
        weights[transposed ? (group % groups * size + i) * rows + group / groups : group * size + i]);
  };
  float largest = 0;
  for (int i = lane_index(); i < size; i += warp_size) largest = fmaxf(largest, fabsf(weight(i)));
  const WeightElement element = element_of(type);
  const auto most = static_cast<float>(element.largest);
  const float scale =
      to_float(from_float<bf16>(across_lanes<1, warp_size>(largest, Larger{}) / (most + 0.5F)));
  for (int i = lane_index(); i < size; i += warp_size) {
    const float number = scale > 0 ? fminf(fmaxf(weight(i) / scale, -most - 1), most) : 0;
    numbers[group * size + i] =
        element.is_integer ? static_cast<i8>(rintf(number)) : static_cast<i8>(e4m3_bits(number));
  }
  if (lane_index() == 0) scales[group] = scale;
}
