// Rewrites X as aligned 16-bit rows, where tensor cores cannot take it as it is.
//
// An f32 becomes two f16s, which together hold 22 of its 24 bits; two bf16s would hold only 16. Each column
// is first scaled by a power of two, to bring it into f16's range.
#pragma once

#include "../common/dependent_launch.cuh"
#include "../common/types.cuh"
#include "gram_params.h"

namespace kjit::device {

/// A block's columns. A warp reads one row of them at a time, with many rows in flight.
template <class T, int Columns>
struct Strip {
  KJIT_CONSTANT int warps = gram_prepare_threads / warp_size;
  KJIT_CONSTANT int batch = 16;

  /// Calls `visit(row, element)` for this thread's rows. Past X, the elements are zero.
  template <class Visit>
  void for_each(Range rows, const Visit& visit) const {
#pragma unroll 1
    for (int first = rows.begin + threadIdx.x / warp_size; first < rows.end; first += batch * warps) {
      Array<T, batch> elements;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int row = first + i * warps;
        const bool present = row < min(rows.end, p.rows) && column < Columns;
        elements[i] = present ? static_cast<const T*>(p.x)[row * p.x_stride + column] : T{};
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i * warps < rows.end) visit(first + i * warps, elements[i]);
      }
    }
  }

  template <class Part>
  void store(int row, Part part) const {
    static_cast<Part*>(p.prepared)[row * p.prepared_stride + column] = part;
  }

  const GramPrepareParams& p;
  int column = blockIdx.x * gram_strip_columns + lane_index();
};

/// The biased exponent of the largest magnitude in the thread's column.
template <int Columns>
int largest_exponent(const Strip<float, Columns>& strip) {
  __shared__ float largest[gram_prepare_threads / warp_size][warp_size];
  const int lane = lane_index();
  float own = 0;
  strip.for_each({0, strip.p.rows}, [&](int /*row*/, float value) { own = fmaxf(own, fabsf(value)); });
  largest[threadIdx.x / warp_size][lane] = own;
  __syncthreads();
  for (const auto& of_warp : largest) own = fmaxf(own, of_warp[lane]);
  return __float_as_int(own) >> 23;
}

template <class Config>
void prepare_strip(const GramPrepareParams& p) {
  using T = typename Config::Element;
  const Strip<T, Config::columns> strip{p};
  allow_next_kernel();
  wait_for_previous_kernel();
  if constexpr (same_type<T, float>) {
    // The largest value lands in [2^14, 2^15). The floor keeps both factors normal numbers.
    const int exponent = max(largest_exponent(strip) - 14, 1);
    const float factor = __int_as_float((254 - exponent) << 23);
    if (threadIdx.x < warp_size) p.scales[strip.column] = __int_as_float(exponent << 23);
    strip.for_each({0, ceil_div(p.rows, gram_split_rows) * gram_split_rows}, [&](int row, float value) {
      const f16 leading = from_float<f16>(value * factor);
      const int place = 2 * row - row % gram_split_rows;
      strip.store(place, leading);
      strip.store(place + gram_split_rows, from_float<f16>(value * factor - to_float(leading)));
    });
  } else {
    const int first = blockIdx.y * gram_strip_rows;
    strip.for_each({first, min(first + gram_strip_rows, p.rows)},
                   [&](int row, T value) { strip.store(row, value); });
  }
}

}  // namespace kjit::device
