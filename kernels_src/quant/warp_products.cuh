// Products of one warp's unpacked weights with x in its registers.
#pragma once

#include "unpack.cuh"

namespace kjit::device {

template <class Config, int Selector, class Value>
void multiply_sparse(Array<Value, 4>& c, const MatrixA& a, const Array<u32, 4>& b, u32 places) {
// The form without the promise of ordered places is for assemblers from before CUDA 12.5.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define KJIT_SPARSE "mma.sp::ordered_metadata"
#else
#define KJIT_SPARSE "mma.sp"
#endif
#define KJIT_MMA(shape, sum)                                                                                 \
  asm(KJIT_SPARSE ".sync.aligned." shape                                                                     \
                  " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"     \
      : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places), \
        "n"(Selector))
  if constexpr (Config::s4) {
    KJIT_MMA("m16n8k128.row.col.s32.s4.s4.s32", "+r");
  } else if constexpr (Config::integer) {
    KJIT_MMA("m16n8k64.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (same_type<typename Config::Element, bf16>) {
    KJIT_MMA("m16n8k32.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    KJIT_MMA("m16n8k32.row.col.f32.f16.f16.f32", "+f");
  }
#undef KJIT_MMA
#undef KJIT_SPARSE
}

template <class Config, class Value>
void multiply_dense(Array<Value, 4>& c, const MatrixA& a, const MatrixB& b) {
#define KJIT_MMA(shape, sum)                                                                       \
  asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Config::s4) {
    KJIT_MMA("m16n8k64.row.col.s32.s4.s4.s32", "+r");
  } else if constexpr (Config::integer) {
    KJIT_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (Config::rounded && __CUDA_ARCH__ >= 890) {
    KJIT_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (Config::rounded) {
    // Both sides are widened alike, so their inputs still meet.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto even = widen_even_bytes<f16>;
      const auto odd = widen_odd_bytes<f16>;
      multiply_add<f16>(c, {even(a[2 * i]), even(a[2 * i + 1]), odd(a[2 * i]), odd(a[2 * i + 1])},
                        {even(b[i]), odd(b[i])});
    }
  } else {
    multiply_add<typename Config::Element>(c, a, b);
  }
#undef KJIT_MMA
}

/// Adds the product of one half of a block with 64 bytes of each of eight rows of x.
template <class Config, int Half, class Value>
void add_slice(Array<Value, 4>& c, const Slice<Config::sparse>& slice, const Array<u32, 4>& x) {
  if constexpr (Config::sparse) {
    multiply_sparse<Config, Config::integer ? 0 : Half>(c, slice.parts[0], x, slice.places);
  } else {
    multiply_dense<Config>(c, slice.parts[0], {x[0], x[1]});
    multiply_dense<Config>(c, slice.parts[1], {x[2], x[3]});
  }
}

}  // namespace kjit::device
