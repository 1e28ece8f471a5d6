// What comes before the product, a block to a row of x: rounding it to bytes, or putting it in the weights'
// order.
#pragma once

#include "../common/dependent_launch.cuh"
#include "../common/rounding.cuh"
#include "quant_linear_params.h"

namespace kjit::device {

template <class Config>
class RowPreparer {
  using T = typename Config::Element;

 public:
  explicit RowPreparer(const PrepareParams& p)
      : p_{p}, row_{static_cast<const T*>(p.x) + blockIdx.x * p.stride}, chunks_{p.inputs / Chunk<T>::size} {}

  void run() const {
    if constexpr (!Config::rounded) {
      reorder();
    } else if constexpr (Config::integer) {
      round_to_integers(row_rounding());
    } else if constexpr (Config::group_size == 0) {
      const Rounding rounding = row_rounding();
#pragma unroll 4
      for (int i = threadIdx.x; i < chunks_; i += blockDim.x)
        prepared<uint2>(chunks_)[i] = rounding.to_e4m3(chunk(i));
    } else {
      round_groups();
    }
  }

 private:
  Chunk<T> chunk(int index) const { return reinterpret_cast<const Chunk<T>*>(row_)[index]; }

  template <class Piece>
  Piece* prepared(int pieces) const {
    return static_cast<Piece*>(p_.prepared) + i64{blockIdx.x} * pieces;
  }

  void reorder() const {
    for (int i = threadIdx.x; i < chunks_; i += blockDim.x) {
      Chunk<T> gathered{};
#pragma unroll
      for (int e = 0; e < gathered.size; ++e)
        gathered.insert(e, row_[min(static_cast<u32>(p_.order[i * gathered.size + e]), p_.inputs - 1U)]);
      store_whole(prepared<T>(p_.inputs) + i * gathered.size, gathered);
    }
  }

  Rounding row_rounding() const {
    __shared__ u32 of_warps[max_quantize_threads / warp_size];
    u32 bits = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < chunks_; i += blockDim.x) bits = max(bits, largest_bits(chunk(i)));
    of_warps[threadIdx.x / warp_size] = __reduce_max_sync(all_lanes, bits);
    __syncthreads();
    bits = __reduce_max_sync(all_lanes, lane_index() < blockDim.x / warp_size ? of_warps[lane_index()] : 0);
    Rounding rounding = Rounding::of_largest<T>(bits, Config::largest_activation);
    if (p_.fixed_scale != nullptr) rounding = rounding.with_scale(*p_.fixed_scale);
    if (threadIdx.x == 0) p_.scales[blockIdx.x] = rounding.scale;
    return rounding;
  }

  void round_groups() const {
#pragma unroll 4
    for (int i = threadIdx.x; i < round_up(chunks_, warp_size); i += blockDim.x) {
      const Chunk<T> x = i < chunks_ ? chunk(i) : Chunk<T>{};
      const Rounding rounding = fp8_group_rounding(x);
      if (i >= chunks_) continue;
      prepared<uint2>(chunks_)[i] = rounding.to_e4m3(x);
      if (i % fp8_group_lanes == 0)
        p_.scales[i / fp8_group_lanes * p_.scales_stride + blockIdx.x] = rounding.scale;
    }
  }

  void round_to_integers(Rounding rounding) const {
    struct alignas(16) Values {
      T at[quantize_piece];
    };
    struct alignas(16) Integers {
      u32 words[quantize_piece / 4];
    };

    const int pieces = p_.inputs / quantize_piece;
    for (int piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
      const Values values = reinterpret_cast<const Values*>(row_)[piece];
      const auto rounded = [&](int place) {
        const float x = to_float(values.at[input_at(place, Config::sparse)]);
        return __float_as_uint(rounding.raised_integer(x, Config::largest_activation));
      };
      Integers integers;
#pragma unroll
      for (int i = 0; i < quantize_piece; i += 4) {
        integers.words[i / 4] = __byte_perm(__byte_perm(rounded(i), rounded(i + 1), 0x40),
                                            __byte_perm(rounded(i + 2), rounded(i + 3), 0x40), 0x5410);
      }
      prepared<Integers>(pieces)[piece] = integers;
    }
  }

  const PrepareParams& p_;
  const T* row_;
  int chunks_;
};

}  // namespace kjit::device

extern "C" __global__ void __launch_bounds__(kjit::device::max_quantize_threads)
    quantize_rows(const __grid_constant__ kjit::device::PrepareParams params) {
  kjit::device::wait_for_previous_kernel();
  kjit::device::allow_next_kernel();
  kjit::device::RowPreparer<Config>{params}.run();
}
