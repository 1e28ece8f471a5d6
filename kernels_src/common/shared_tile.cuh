// A small matrix of a 16-bit type in shared memory, on its way from global memory to tensor cores.
#pragma once

#include "async_copy.cuh"
#include "chunk.cuh"
#include "mma.cuh"

namespace kjit::device {

/// `Columns` is a multiple of 16. Rows are padded, which spreads any eight over all banks.
template <int Rows, int Columns>
struct SharedTile {
  KJIT_CONSTANT int pitch = 2 * Columns + 16;
  KJIT_CONSTANT int bytes = Rows * pitch;

  /// Starts a copy by a block of `Threads`. What is past `rows` becomes zero.
  template <int Threads, class T>
  void load(const T* first, i64 stride, int rows = Rows) const {
    constexpr int chunks = Columns / 8;
#pragma unroll 8
    for (int turn = 0; turn < ceil_div(Rows * chunks, Threads); ++turn) {
      // Where the threads cover whole rows, each keeps its column, and only its row goes up by turns.
      const int skipped = Threads % chunks == 0 ? turn * (Threads / chunks) : 0;
      const u32 index = turn * Threads - skipped * chunks + threadIdx.x;
      const int row = skipped + index / chunks;
      const int column = index % chunks * 8;
      const T* source = first + index / chunks * stride + column + skipped * stride;
      if (Rows * chunks % Threads == 0 || row < Rows)
        copy_async<16>(address + row * pitch + 2 * column, source, row < rows);
    }
  }

  /// 16 x 16 from this corner on.
  template <bool Transposed = false>
  MatrixA square(int row, int column) const {
    const int lane = lane_index();
    return load_blocks<Transposed>(address + (row + lane % 16) * pitch + 2 * column + lane / 16 * 16);
  }

  /// The square as the right-hand side of two products: of a times its transpose, a half of its rows each,
  Array<MatrixB, 2> by_rows(int row, int column) const {
    const int lane = lane_index();
    const int own_row = row + lane / 16 * 8 + lane % 8;
    return as_halves(load_blocks<false>(address + own_row * pitch + 2 * column + lane / 8 % 2 * 16));
  }

  /// or of a times the square itself, a half of its columns each.
  Array<MatrixB, 2> by_columns(int row, int column) const { return as_halves(square<true>(row, column)); }

  template <class T>
  Chunk<T> chunk(int row, int index) const {
    return *reinterpret_cast<const Chunk<T>*>(shared_pointer(address + row * pitch + 16 * index));
  }

  u32 address;
};

inline u32 dynamic_shared_address() {
  extern __shared__ __align__(16) u8 tile_memory[];
  return shared_address(tile_memory);
}

}  // namespace kjit::device
