// Turns the packed triangle back into rows of the symmetric matrix.
#pragma once

#include "../common/types.cuh"
#include "gram_params.h"

namespace kjit::device {

/// One square of `rows`, by a block of 32 x 8 threads. `full` starts at the first of the rows.
inline void expand_block(const float* packed, int columns, Range rows, float* full, i64 stride) {
  constexpr int size = gram_block_size;
  __shared__ float mirrored[size][size + 1];
  const int first_row = rows.begin + blockIdx.y * size;
  const int first_column = blockIdx.x * size;
  const int lane = threadIdx.x;

  // What lies below the diagonal is read along the rows of its mirror image.
  for (int i = threadIdx.y; i < size; i += blockDim.y) {
    const int row = first_row + lane;
    const int column = first_column + i;
    if (column < row && row < rows.end) mirrored[lane][i] = packed[packed_row(column, columns) + row];
  }
  __syncthreads();
  for (int i = threadIdx.y; i < size; i += blockDim.y) {
    const int row = first_row + i;
    const int column = first_column + lane;
    if (row >= rows.end || column >= columns) return;
    full[(row - rows.begin) * stride + column] =
        column < row ? mirrored[i][lane] : packed[packed_row(row, columns) + column];
  }
}

}  // namespace kjit::device
