// Hopper's matrix product, which a group of four warps starts and which then goes on by itself.
#pragma once

#include "../common/mma.cuh"
#include "wgmma_operands.h"

namespace kjit::device {

/// Describes swizzled panels in shared memory. `panel_bytes` leads from one to the next in a transposed
/// operand.
inline u64 describe_panels(u32 address, u32 panel_bytes) {
  constexpr u64 eight_rows = 1024 / 16;
  constexpr u64 swizzle_128_bytes = 1;
  return (swizzle_128_bytes << 62) | (eight_rows << 32) | (panel_bytes / 16 << 16) | (address % 0x40000 / 16);
}

/// Comes before a batch of products, and after any other use of their registers.
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until all but the latest `Pending` batches are done.
template <int Pending>
void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

#define KJIT_WGMMA_OF(width, type, ...)                                                                     \
  asm volatile(KJIT_OPERANDS_##width(                                                                       \
                   KJIT_NO_OPERANDS,                                                                        \
                   KJIT_SET_ADD) "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type      \
                                 " {%0, %1, %2, %3" KJIT_OPERANDS_##width(KJIT_SUM_NAMES, KJIT_INPUT_NAMES) \
               : KJIT_FLOAT_FRAGMENT(0) KJIT_OPERANDS_##width(KJIT_FLOAT_SUMS, KJIT_NO_OPERANDS)            \
               : __VA_ARGS__, "l"(b), "r"(int{add}), "n"(int{Transposed}));
#define KJIT_CASE(width)                                                      \
  if constexpr (Width == width && same_type<T, bf16>) KJIT_WGMMA(width, bf16) \
  if constexpr (Width == width && same_type<T, f16>) KJIT_WGMMA(width, f16)

/// sums = a bᵀ, plus sums if `add`, where a is 64 x 16 and b is Width x 16.
template <class T, int Width, bool Transposed, class Fragments>
void start_product(Fragments& sums, u64 a, u64 b, bool add) {
#define KJIT_SET_ADD(fragment, a, b, add, ...) "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;"
#define KJIT_INPUT_NAMES(fragment, a, b, add, transposed, ...) \
  "}, %" #a ", %" #b ", add, 1, 1, %" #transposed ", %" #transposed "; }"
#define KJIT_WGMMA(width, type) KJIT_WGMMA_OF(width, type, "l"(a))
  KJIT_EACH_WIDTH(KJIT_CASE)
#undef KJIT_WGMMA
#undef KJIT_INPUT_NAMES
#undef KJIT_SET_ADD
}

/// The same with a in registers. Only b may be transposed.
template <class T, int Width, bool Transposed, class Fragments>
void start_product(Fragments& sums, const MatrixA& a, u64 b, bool add) {
#define KJIT_SET_ADD(fragment, a0, a1, a2, a3, b, add, ...) "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;"
#define KJIT_INPUT_NAMES(fragment, a0, a1, a2, a3, b, add, transposed) \
  "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", add, 1, 1, %" #transposed "; }"
#define KJIT_WGMMA(width, type) KJIT_WGMMA_OF(width, type, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
  KJIT_EACH_WIDTH(KJIT_CASE)
#undef KJIT_WGMMA
#undef KJIT_INPUT_NAMES
#undef KJIT_SET_ADD
}

#undef KJIT_WGMMA_OF
#undef KJIT_CASE

/// In e4m3, where a is 64 x 32 and b is Width x 32.
template <int Width, class Fragments>
void start_fp8_product(Fragments& sums, u64 a, u64 b, bool add) {
#define KJIT_SET_ADD(fragment, a, b, add, ...) "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;"
#define KJIT_INPUT_NAMES(fragment, a, b, ...) "}, %" #a ", %" #b ", add, 1, 1; }"
#define KJIT_CASE(width)                                                                               \
  if constexpr (Width == width) {                                                                      \
    asm volatile(                                                                                      \
        KJIT_OPERANDS_##width(KJIT_NO_OPERANDS,                                                        \
                              KJIT_SET_ADD) "wgmma.mma_async.sync.aligned.m64n" #width                 \
                                            "k32.f32.e4m3.e4m3 {%0, %1, %2, %3" KJIT_OPERANDS_##width( \
                                                KJIT_SUM_NAMES, KJIT_INPUT_NAMES)                      \
        : KJIT_FLOAT_FRAGMENT(0) KJIT_OPERANDS_##width(KJIT_FLOAT_SUMS, KJIT_NO_OPERANDS)              \
        : "l"(a), "l"(b), "r"(int{add}));                                                              \
  }
  KJIT_EACH_WIDTH(KJIT_CASE)
#undef KJIT_CASE
#undef KJIT_INPUT_NAMES
#undef KJIT_SET_ADD
}

}  // namespace kjit::device
