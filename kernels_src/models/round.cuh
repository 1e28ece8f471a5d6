// Rounds a matrix to nearest as it is loaded.

#include "../common/reduce.cuh"
#include "../common/rounding.cuh"
#include "../quant/format.h"

using namespace kjit::device;

/// A warp for each group of a row's neighbouring weights. The scales are exact in bf16.
///
/// If there are `bounds`, each times the length of a group's inputs is the most by which their product with
/// these integers can differ from that with the weights, as tensor cores compute both.
extern "C" __global__ void round_groups(const bf16* weights, i64 rows, int groups, int size, bool transposed,
                                        WeightType type, i8* numbers, float* scales, float* bounds) {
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
  float squares = 0;
  for (int i = lane_index(); i < size; i += warp_size) {
    const float exact = scale > 0 ? weight(i) / scale : weight(i);
    const float number = scale > 0 ? fminf(fmaxf(exact, -most - 1), most) : 0;
    numbers[group * size + i] =
        element.is_integer ? static_cast<i8>(rintf(number)) : static_cast<i8>(e4m3_bits(number));
    squares += (exact - rintf(number)) * (exact - rintf(number));
  }
  // Both sums are within 2^-15 of their terms' magnitudes, which together are under 512 scales an input.
  const float error = sqrtf(group_sum<warp_size>(squares)) * (1 + 0x1p-10F) + sqrtf(size) / 64;
  if (lane_index() == 0 && bounds != nullptr) bounds[group] = scale * error + 0x1p-110F;
  if (lane_index() == 0) scales[group] = scale;
}
