#include <cuda_bf16.h>

#include <cstdint>

__global__ void scale(__nv_bfloat16* values, std::int64_t count, float factor) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) values[i] = __float2bfloat16(__bfloat162float(values[i]) * factor);
}
