// A row's tokens are dealt out in turn to groups, so that likely neighbours land in different ones.
#pragma once

#include "../common/types.cuh"
#include "sample_params.h"

namespace kjit::device {

KJIT_CONSTANT int groups = Config::parts * warp_size;

/// NaN, which loses to every logit.
inline float no_logit() { return __int_as_float(-1); }

/// Visits the logit and the token of every `Slices`th member of a group.
template <int Slices, class Visit>
void for_each_member(const SampleParams& p, i64 row, int group, int slice, const Visit& visit) {
  constexpr int stride = Slices * groups;
  constexpr int batch = smaller(8, ceil_div(Config::vocabulary, stride));
  const auto* logits = p.logits.row<const Config::Element>(row, 0);
#pragma unroll 1
  for (int first = group + slice * groups; first < Config::vocabulary; first += batch * stride) {
    Array<float, batch> loaded;
#pragma unroll
    for (int i = 0; i < batch; ++i)
      loaded[i] = to_float(logits[min(first + i * stride, Config::vocabulary - 1)]);
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (first + i * stride < Config::vocabulary) visit(loaded[i], first + i * stride);
    }
  }
}

/// A block's share of a row: a group for each lane, and a slice of them for each warp.
struct Part {
  template <class Visit>
  void for_each_logit(const SampleParams& p, const Visit& visit) const {
    for_each_member<Config::warps>(p, row, group, threadIdx.x / warp_size, visit);
  }

  /// Combines the values of a group's slices, and gives all of them the result.
  template <class T, class Combine>
  static T across_slices(T value, const Combine& combine) {
    __shared__ T of_slices[Config::warps * warp_size];
    of_slices[threadIdx.x] = value;
    __syncthreads();
    value = of_slices[lane_index()];
#pragma unroll
    for (int slice = 1; slice < Config::warps; ++slice)
      value = combine(value, of_slices[slice * warp_size + lane_index()]);
    return value;
  }

  int row = blockIdx.x / Config::parts;
  int group = blockIdx.x % Config::parts * warp_size + lane_index();
};

/// The unnormalised probability of a rank, where that of rank 0 is `whole`.
inline u64 mass_of(u32 rank, float whole = 0x1p40F) {
  return __float2ull_rn(whole * __expf(rank * (-1.0F / int{ranks_per_unit})));
}

}  // namespace kjit::device
