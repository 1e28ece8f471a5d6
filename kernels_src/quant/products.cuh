// Products of a tile's weights with a panel of x in shared memory.
#pragma once

#include "../matrix/sums.cuh"
#include "warp_products.cuh"

namespace kjit::device {

#if KJIT_HOPPER

/// sums += a bᵀ. For 16-bit types, `Selector` says which threads' `places` count.
template <class Config, int Width, int Selector, class Fragments>
void start_unpacked_product(Fragments& sums, const MatrixA& a, u64 b, u32 places) {
  constexpr bool integer = Config::integer;
  constexpr bool half = !integer && same_type<typename Config::Element, f16>;
#define KJIT_DENSE(fragment, a0, a1, a2, a3, b, ...) "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b
#define KJIT_SPARSE(fragment, a0, a1, a2, a3, b, places, selector) \
  KJIT_DENSE(fragment, a0, a1, a2, a3, b) ", %" #places ", %" #selector
#define KJIT_WGMMA(width, sp, shape, Inputs, flags, SUM)                                             \
  asm volatile("wgmma.mma_async" sp ".sync.aligned.m64n" #width shape                                \
               " {%0, %1, %2, %3" KJIT_OPERANDS_##width(KJIT_SUM_NAMES, Inputs) flags                \
               : KJIT_##SUM##_FRAGMENT(0) KJIT_OPERANDS_##width(KJIT_##SUM##_SUMS, KJIT_NO_OPERANDS) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(places), "n"(Selector));
#define KJIT_BOTH(width, dense_k, sparse_k, types, flags, SUM)                                      \
  {                                                                                                 \
    if constexpr (Config::sparse) KJIT_WGMMA(width, ".sp", sparse_k types, KJIT_SPARSE, flags, SUM) \
    if constexpr (!Config::sparse) KJIT_WGMMA(width, "", dense_k types, KJIT_DENSE, flags, SUM)     \
  }
#define KJIT_CASE(width)                                                                       \
  if constexpr (Width == width) {                                                              \
    if constexpr (integer) KJIT_BOTH(width, "k32", "k64", ".s32.s8.s8", ", 1;", INT)           \
    if constexpr (half) KJIT_BOTH(width, "k16", "k32", ".f32.f16.f16", ", 1, 1, 1, 0;", FLOAT) \
    if constexpr (!integer && !half)                                                           \
      KJIT_BOTH(width, "k16", "k32", ".f32.bf16.bf16", ", 1, 1, 1, 0;", FLOAT)                 \
    return;                                                                                    \
  }
  // clang-format off
  KJIT_CASE(8) KJIT_CASE(16) KJIT_CASE(32) KJIT_CASE(64) KJIT_CASE(96) KJIT_CASE(128) KJIT_CASE(176) KJIT_CASE(256)
  __trap();
  // clang-format on
#undef KJIT_CASE
#undef KJIT_BOTH
#undef KJIT_WGMMA
#undef KJIT_SPARSE
#undef KJIT_DENSE
}

/// Adds the product with one half of a panel. It goes on by itself, and reads `slice` until it is waited for.
template <class Config, int Half, class Width, class Fragments>
void multiply_slice(Fragments& sums, Width /*width*/, const Slice<Config::sparse>& slice, u32 stage,
                    int panel_offset) {
  begin_products();
#pragma unroll
  for (int i = 0; i < slice.parts.size; ++i) {
    start_unpacked_product<Config, Width::columns, Config::integer ? 0 : Half>(
        sums, slice.parts[i], Panels<false>{stage}.descriptor(2 * Half + i) + panel_offset / 16,
        slice.places);
  }
  commit_products();
}

/// Describes one slice of the FP8 weights that meet a panel. They are two blocks, `apart` bytes from each
/// other, and the next tile's may follow each.
inline u64 describe_fp8_weights(u32 address, int apart, int slice) {
  constexpr u64 next_cell = WeightLayout::fp8_byte(0, fp8_piece) / 16;
  constexpr u64 eight_rows = WeightLayout::fp8_byte(8, 0) / 16;
  return ((eight_rows << 32) | (next_cell << 16) | (address % 0x40000 / 16)) + slice / 2 * apart / 16 +
         slice % 2 * 2 * next_cell;
}

#else

/// Adds the product with one half of a panel.
template <class Config, int Half, class Width, class Fragments>
void multiply_slice(Fragments& sums, Width width, const Slice<Config::sparse>& slice, u32 stage,
                    int panel_offset) {
  const int lane = lane_index();
#pragma unroll
  for (int f = 0; f < sums.size; ++f) {
    if (f % 2 == 0 && f * fragment_columns >= width.columns) break;
    const auto b = load_blocks<false>(stage + panel_offset +
                                      swizzled(f * fragment_columns + lane % 8, 4 * Half + lane / 8));
    add_slice<Config, Half>(sums[f], slice, b);
  }
}

#endif

}  // namespace kjit::device
