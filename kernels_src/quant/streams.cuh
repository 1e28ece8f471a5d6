// For the hidden states of a model and of its quantised twin.

#include "../common/chunk.cuh"
#include "../common/reduce.cuh"

namespace kjit::device {

extern "C" __global__ void subtract(const Chunk<bf16>* a, const Chunk<bf16>* b, Chunk<bf16>* difference,
                                    i64 chunks) {
  const i64 index = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= chunks) return;
  const Chunk<bf16> from = a[index];
  const Chunk<bf16> taken = b[index];
  Chunk<bf16>::Floats values;
#pragma unroll
  for (int i = 0; i < values.size; ++i) values[i] = from[i] - taken[i];
  store_whole(reinterpret_cast<bf16*>(difference + index), Chunk<bf16>::round(values));
}

/// A block for each row that is wanted.
extern "C" __global__ void gather_rows(const Chunk<bf16>* all, const int* rows, Chunk<bf16>* some,
                                       int chunks) {
  for (int i = threadIdx.x; i < chunks; i += blockDim.x)
    some[i64{blockIdx.x} * chunks + i] = all[i64{rows[blockIdx.x]} * chunks + i];
}

/// A warp for each token.
extern "C" __global__ void relative_errors(const bf16* exact, const bf16* other, int width, float* errors) {
  float squares = 0;
  float error_squares = 0;
  for (i64 i = i64{blockIdx.x} * width + threadIdx.x; i < (blockIdx.x + 1LL) * width; i += warp_size) {
    const float error = to_float(other[i]) - to_float(exact[i]);
    squares += to_float(exact[i]) * to_float(exact[i]);
    error_squares += error * error;
  }
  error_squares = group_sum<warp_size>(error_squares);
  squares = group_sum<warp_size>(squares);
  errors[blockIdx.x] = error_squares == 0 ? 0 : sqrtf(error_squares / squares);
}

}  // namespace kjit::device
