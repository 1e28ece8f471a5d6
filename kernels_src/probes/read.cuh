// Reads memory and does nothing else, to find the card's bandwidth.

#include "../common/chunk.cuh"

extern "C" __global__ void read(const kjit::device::Chunk<float>* data, unsigned* sink) {
  unsigned mixed = 0;
#pragma unroll
  for (int i = 0; i < Config::chunks_per_thread; ++i) {
    const auto chunk = data[(blockIdx.x * 1ULL * Config::chunks_per_thread + i) * blockDim.x + threadIdx.x];
    mixed ^= chunk.words[0] ^ chunk.words[1] ^ chunk.words[2] ^ chunk.words[3];
  }
  if (mixed == 0x9e3779b9) *sink = mixed;  // almost never, but the loads must stay
}
