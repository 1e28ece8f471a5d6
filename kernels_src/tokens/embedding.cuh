// A block copies one row.

#include "../common/chunk.cuh"
#include "../common/dependent_launch.cuh"
#include "embedding_params.h"

namespace kjit::device {

template <class Config>
void embedding(const EmbeddingParams& p) {
  using T = typename Config::Element;
  allow_next_kernel();
  wait_for_previous_kernel();
  const i64 token = p.tokens[blockIdx.x];
  const bool known = 0 <= token && token < Config::vocabulary;
  for (int first = threadIdx.x * Chunk<T>::size; first < Config::hidden;
       first += blockDim.x * Chunk<T>::size) {
    store_whole(
        p.y.row<T>(blockIdx.x, 0) + first,
        known ? *reinterpret_cast<const Chunk<T>*>(p.table.row<const T>(token, 0) + first) : Chunk<T>{});
  }
}

}  // namespace kjit::device

extern "C" __global__ void embedding(const __grid_constant__ kjit::device::EmbeddingParams params) {
  kjit::device::embedding<Config>(params);
}

/// Serves Decoder, whose counters are a step's position and its cache's length. It is here so that a bundle
/// of a decoder's ops has it too.
extern "C" __global__ void advance_counters(int* counters, int tokens) {
  kjit::device::allow_next_kernel();
  kjit::device::wait_for_previous_kernel();
  counters[threadIdx.x] += tokens;
}
