// What passes between one draw and the next.

#include "../common/types.cuh"
#include "tokens.h"

extern "C" __global__ void take_drawn(int* tokens, int count, const int* drawn) {
  using namespace kjit::device;
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count && is_drawn(tokens[index])) tokens[index] = drawn[drawn_id(tokens[index])];
}

/// Numbers tokens or experts from a rank's first, so that the others' are out of range.
extern "C" __global__ void count_from(int* ids, int count, int first) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) ids[index] -= first;
}

/// Makes the `sample` op's counts, with a block for each history.
extern "C" __global__ void count_tokens(const kjit::device::History* histories, const int* tokens,
                                        int* counts, int vocabulary) {
  const auto [row, begin, generated, end] = histories[blockIdx.x];
  counts += kjit::device::i64{row} * vocabulary;
  const auto for_each = [](int first, int last, const auto& visit) {
    for (int i = first + threadIdx.x; i < last; i += blockDim.x) visit(i);
    __syncthreads();
  };
  for_each(0, vocabulary, [&](int token) { counts[token] = 0; });
  for_each(begin, generated, [&](int i) { counts[tokens[i]] = -1; });
  for_each(generated, end, [&](int i) { counts[tokens[i]] = 0; });
  for_each(generated, end, [&](int i) { atomicAdd(&counts[tokens[i]], 1); });
}
