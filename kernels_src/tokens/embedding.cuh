// A block copies one row.

#include "../common/dependent_launch.cuh"
#include "../common/norm.cuh"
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
    const auto chunk =
        known ? *reinterpret_cast<const Chunk<T>*>(p.table.row<const T>(token, 0) + first) : Chunk<T>{};
    store_whole(p.y.row<T>(blockIdx.x, 0) + first,
                Config::scale == 1 ? chunk : scaled(chunk, to_float(from_float<T>(Config::scale))));
  }
}

}  // namespace kjit::device

extern "C" __global__ void embedding(const __grid_constant__ kjit::device::EmbeddingParams params) {
  kjit::device::embedding<Config>(params);
}
