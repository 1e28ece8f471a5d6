// A matrix, as the loader and the workers both cut it up.
#pragma once

#include "../common/types.cuh"
#include "params.h"
#include "shares.h"

namespace kjit::device::megakernel {

// These two are read afresh, or the compiler would work out every phase's addresses at the start, and spill
// some.

inline int fresh_lane() {
  int index;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
  __builtin_assume(index >= 0 && index < warp_size);
  return index;
}

inline int block_index() {
  int index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

/// A block takes a run of the outputs. Their rows arrive eight at a time, in as many strips of columns as it
/// takes. A gated output has two rows, which arrive side by side.
template <int Outputs, int Inputs, bool Gated = false>
struct MatrixShape {
  KJIT_CONSTANT int inputs = Inputs;
  KJIT_CONSTANT int rows_per_output = Gated ? 2 : 1;
  KJIT_CONSTANT int outputs_per_block = Share::size_for(Outputs, Config::blocks, 2);
  KJIT_CONSTANT int strips = ceil_div(Inputs, stage_columns);
  KJIT_CONSTANT int strip_columns = round_up(ceil_div(Inputs, strips), stage_columns / workers);

  static Share share() { return Share::of(Outputs, outputs_per_block, block_index()); }
  static constexpr int stages_for(int rows) { return ceil_div(rows, stage_rows) * strips; }
  static int width_of(int strip) { return min(strip_columns, Inputs - strip * strip_columns); }

  /// Where in the matrix a row of a run of outputs lies.
  static int row_of(int first_output, int row) {
    return first_output + row / rows_per_output + row % rows_per_output * Outputs;
  }
};

template <class Spec>
using ShapeOf = MatrixShape<Spec::outputs, Spec::inputs, Spec::gated>;

/// The two elements from `first` on of a bf16 vector.
inline u32 pair_at(const void* vector, i64 first) { return static_cast<const u32*>(vector)[first / 2]; }

}  // namespace kjit::device::megakernel
