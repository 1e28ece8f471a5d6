// Weights for timing a model that has none.

#include "../common/types.cuh"

/// Uniform within `spread` of `mean`, in bf16 or f32.
extern "C" __global__ void fill_at_random(void* data, long long count, int is_f32, unsigned seed, float mean,
                                          float spread) {
  using namespace kjit::device;
  for (i64 i = i64{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += i64{gridDim.x} * blockDim.x) {
    u64 bits = (i + (u64{seed} << 40)) * 0x9e3779b97f4a7c15;
    for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0xd1342543de82ef95;
    const float value = mean + spread * 0x1p-31F * static_cast<float>(static_cast<int>(bits >> 32));
    if (is_f32 != 0) {
      static_cast<float*>(data)[i] = value;
    } else {
      static_cast<bf16*>(data)[i] = from_float<bf16>(value);
    }
  }
}
