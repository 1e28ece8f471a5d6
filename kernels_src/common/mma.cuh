// Warp-wide matrix products on tensor cores.
//
// A warp holds an 8 x 8 block with two neighbouring elements in each thread: those of row `quad()` at columns
// 2 * `quad_lane()` and the next.
#pragma once

#include "types.cuh"

namespace kjit::device {

inline int quad() { return threadIdx.x % warp_size / 4; }
inline int quad_lane() { return threadIdx.x % 4; }

/// 16 x 16 of a 16-bit type. Its blocks are top left, bottom left, top right and bottom right.
using MatrixA = Array<u32, 4>;

/// 16 x 8 of a 16-bit type. Its blocks are the top and the bottom, each transposed.
using MatrixB = Array<u32, 2>;

/// 16 x 8 in f32: two elements of the top block, then two of the bottom one.
using MatrixC = Array<float, 4>;

/// c += a * b
template <class T>
void multiply_add(MatrixC& c, const MatrixA& a, const MatrixB& b) {
#define KJIT_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (same_type<T, bf16>) {
    KJIT_MMA("bf16");
  } else {
    KJIT_MMA("f16");
  }
#undef KJIT_MMA
}

/// Adds a times two halves to two neighbouring sums.
template <class T>
void multiply_add(MatrixC* sums, const MatrixA& a, const Array<MatrixB, 2>& halves) {
  multiply_add<T>(sums[0], a, halves[0]);
  multiply_add<T>(sums[1], a, halves[1]);
}

/// Two neighbouring sums, rounded, as the left-hand side of the next product.
template <class T>
MatrixA as_operand(const MatrixC* sums) {
  return {pack_pair<T>(sums[0][0], sums[0][1]), pack_pair<T>(sums[0][2], sums[0][3]),
          pack_pair<T>(sums[1][0], sums[1][1]), pack_pair<T>(sums[1][2], sums[1][3])};
}

/// Four blocks as two right-hand sides. Each is two neighbouring registers, or it would have to be moved.
inline Array<MatrixB, 2> as_halves(const Array<u32, 4>& blocks) {
  return {MatrixB{blocks[0], blocks[1]}, MatrixB{blocks[2], blocks[3]}};
}

/// Four blocks from shared memory, each one transposed if asked. Thread i gives row i % 8 of block i / 8.
template <bool Transposed>
Array<u32, 4> load_blocks(u32 row_address) {
  Array<u32, 4> blocks;
#define KJIT_LDMATRIX(modifier)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])           \
               : "r"(row_address)                                                             \
               : "memory")
  if constexpr (Transposed) {
    KJIT_LDMATRIX(".trans");
  } else {
    KJIT_LDMATRIX("");
  }
#undef KJIT_LDMATRIX
  return blocks;
}

inline u32 transpose_block(u32 block) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

}  // namespace kjit::device
