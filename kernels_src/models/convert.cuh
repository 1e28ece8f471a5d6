// Writes a trainer's tensor into a weight of another type or layout.

#include "../common/types.cuh"
#include "convert.h"

using namespace kjit::device;

/// From f32, f16 or bf16, to f32 or bf16.
extern "C" __global__ void convert_weight(const WeightCopy copy, const void* from, int size, bool from_f16,
                                          void* to, bool to_f32) {
  for (i64 i = i64{blockIdx.x} * blockDim.x + threadIdx.x; i < copy.count; i += gridDim.x * blockDim.x) {
    const i64 place = copy.place_of(i);
    if (place == RowMap::none) continue;
    const float value = size == 4  ? static_cast<const float*>(from)[i]
                        : from_f16 ? to_float(static_cast<const f16*>(from)[i])
                                   : to_float(static_cast<const bf16*>(from)[i]);
    if (to_f32) {
      static_cast<float*>(to)[place] = value;
    } else {
      static_cast<bf16*>(to)[place] = from_float<bf16>(value);
    }
  }
}
