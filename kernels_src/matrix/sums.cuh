// A group's part of a tile, in registers, and the products that add to it.
#pragma once

#include "../common/mma.cuh"
#include "ring.cuh"
#if KJIT_HOPPER
#include "wgmma.cuh"
#endif

namespace kjit::device {

/// An operand's panels in a stage. Each of their rows is a row of the operand, or, if `Transposed`, a column:
/// a panel then has 64 of the operand's rows, and the next 64 are in the next panel.
template <bool Transposed, int Rows = 64>
struct Panels {
  KJIT_CONSTANT int bytes = Rows * panel_row_bytes;
  KJIT_CONSTANT int slices = panel_columns / 16;

#if KJIT_HOPPER
  u64 descriptor(int slice) const {
    return describe_panels(address, bytes) + slice * (Transposed ? panel_row_bytes : 2);
  }
#endif

  // The 16 x 16 elements of one slice from `row` on, as a product's left-hand side or as two right-hand ones.
  MatrixA left(int row, int slice) const {
    return blocks(row + threadIdx.x / 8 % 2 * 8, 2 * slice + threadIdx.x / 16 % 2);
  }
  Array<MatrixB, 2> right(int row, int slice) const {
    return as_halves(blocks(row + threadIdx.x / 16 % 2 * 8, 2 * slice + threadIdx.x / 8 % 2));
  }

  /// Each eight threads name one block, by its first row and its half of a slice.
  Array<u32, 4> blocks(int row, int half) const {
    const int line = threadIdx.x % 8;
    return load_blocks<Transposed>(address + (Transposed
                                                  ? row / 64 * bytes + swizzled(half * 8 + line, row % 64 / 8)
                                                  : swizzled(row + line, half)));
  }

  u32 address;
};

/// A width known when compiling, which wgmma needs.
template <int Columns>
struct FixedWidth {
  KJIT_CONSTANT int known = Columns;
  KJIT_CONSTANT int columns = Columns;
};

struct AnyWidth {
  KJIT_CONSTANT int known = 0;
  int columns;
};

/// Makes one batch of the products that `multiply()` starts.
template <class Multiply>
void start_products(const Multiply& multiply) {
#if KJIT_HOPPER
  begin_products();
  multiply();
  commit_products();
#else
  multiply();
#endif
}

/// Returns when all but the latest `Pending` of the warp's batches of products are done with their operands.
template <int Pending>
void finish_products() {
#if KJIT_HOPPER
  wait_for_products<Pending>();
#endif
}

/// Calls `body` with one of the listed widths, in the form that the target's products take.
template <int First, int... Rest, class Body>
void with_width(Widths<First, Rest...> /*choices*/, int width, const Body& body) {
  if constexpr (!hopper) {
    body(AnyWidth{width});
  } else if constexpr (sizeof...(Rest) == 0) {
    body(FixedWidth<First>{});
  } else {
    if (width == First) return body(FixedWidth<First>{});
    with_width(Widths<Rest...>{}, width, body);
  }
}

/// 64 rows by up to `MaxWidth` columns, as fragments of 16 x 8. wgmma gives each warp 16 whole rows.
/// Elsewhere the warps may stand two by two, which nearly halves their reads of shared memory.
template <int MaxWidth, class Value = float, bool WholeRows = hopper>
struct Sums {
  KJIT_CONSTANT int count = MaxWidth / fragment_columns;

  static int warp() { return threadIdx.x / warp_size % 4; }
  static int row_of(int fragment) {
    return WholeRows ? warp() * 16 : warp() / 2 * 32 + fragment / 2 % 2 * 16;
  }
  static int column_of(int fragment) {
    return WholeRows ? fragment * 8 : fragment / 4 * 32 + warp() % 2 * 16 + fragment % 2 * 8;
  }

  template <int Column>
  auto& from_column() {
    constexpr int first = Column / fragment_columns;
    return reinterpret_cast<Array<Array<Value, 4>, count - first>&>(fragments[first]);
  }

  /// Adds the product of one slice of `a` and one of `b`, or starts anew from it. Call it inside `consume`.
  template <class T, class Width, bool Transposed>
  void multiply([[maybe_unused]] Width width, Panels<Transposed> a, int a_slice, Panels<Transposed> b,
                int b_slice, bool anew) {
#if KJIT_HOPPER
    constexpr int part = smaller(Width::columns, widest_product);
    start_product<T, part, Transposed>(fragments, a.descriptor(a_slice), b.descriptor(b_slice), !anew);
    if constexpr (part < Width::columns) {
      static_assert(!Transposed);
      start_product<T, Width::columns - part, false>(from_column<part>(), a.descriptor(a_slice),
                                                     b.descriptor(b_slice) + part * panel_row_bytes / 16,
                                                     !anew);
    }
#else
    if (anew) fragments = {};
    const MatrixA top = a.left(row_of(0), a_slice);
    const MatrixA bottom = a.left(row_of(2), a_slice);
#pragma unroll
    for (int f = 0; f < count; f += 4) {
      if (column_of(f) >= width.columns) break;
      const auto halves = b.right(column_of(f), b_slice);
      multiply_add<T>(&fragments[f], top, halves);
      multiply_add<T>(&fragments[f + 2], bottom, halves);
    }
#endif
  }

  /// Adds the product of the warp's 16 whole rows, from its registers, and one slice of `b`.
  template <class T, class Width>
  void multiply([[maybe_unused]] Width width, const MatrixA& a, Panels<false> b, int slice) {
#if KJIT_HOPPER
    start_product<T, Width::columns, false>(fragments, a, b.descriptor(slice), true);
#else
#pragma unroll
    for (int f = 0; f < count; f += 2) {
      if (column_of(f) >= width.columns) break;
      multiply_add<T>(&fragments[f], a, b.right(column_of(f), slice));
    }
#endif
  }

  /// Calls `multiply(stage's address, whether it is the first)` for the ring's next `steps` stages.
  template <class AnyRing, class Multiply>
  void consume(AnyRing& ring, int steps, const Multiply& multiply) {
#if KJIT_HOPPER
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const TakenStage stage = ring.take();
      start_products([&] { multiply(stage.address, step == 0); });
      wait_for_products<1>();
      if (step > 0) ring.release(previous);
      previous = stage.index;
    }
    wait_for_products<0>();
    ring.release(previous);
#else
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const TakenStage stage = ring.take();
      multiply(stage.address, step == 0);
      ring.release(stage.index);
    }
#endif
  }

  /// Keeps the compiler from moving other uses of the sums to where products are under way.
  void settle() {
#pragma unroll
    for (int i = 0; i < 4 * count; ++i) {
      if constexpr (same_type<Value, float>) {
        asm volatile("" : "+f"(fragments[i / 4][i % 4])::"memory");
      } else {
        asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
      }
    }
  }

  void operator+=(const Sums& other) {
#pragma unroll
    for (int i = 0; i < 4 * count; ++i) fragments[i / 4][i % 4] += other.fragments[i / 4][i % 4];
  }

  /// Integer sums travel through shared memory as the floats with their bits.
  float bits(int fragment, int index) const {
    if constexpr (same_type<Value, float>) {
      return fragments[fragment][index];
    } else {
      return __int_as_float(fragments[fragment][index]);
    }
  }

  void add_bits(int fragment, float4 bits) {
    const float sent[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (same_type<Value, float>) {
        fragments[fragment][i] += sent[i];
      } else {
        fragments[fragment][i] += __float_as_int(sent[i]);
      }
    }
  }

  Array<Array<Value, 4>, count> fragments;
};

}  // namespace kjit::device
