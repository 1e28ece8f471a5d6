// From stored weights, one part below the other, to packed ones. A block of threads makes each block of each
// tile.

#include "../common/types.cuh"
#include "stored.h"

namespace kjit::device {

inline int stored_number(const RepackParams& p, int place, int input) {
  int row = p.rows.row_at(place);
  if (row == RowOrder::padding || input >= p.inputs) return 0;
  for (int part = 0; part < RepackParams::most_parts; row -= p.parts[part++].rows) {
    if (row >= p.parts[part].rows) continue;
    const int number = p.parts[part].at(row, p.order != nullptr ? p.order[input] : input);
    if (number == StoredValues::flawed) *p.flawed_part = part;
    return number;
  }
  return 0;
}

extern "C" __global__ void __launch_bounds__(group_threads) repack(const __grid_constant__ RepackParams p) {
  constexpr WeightLayout layout{WeightType{Config::weight_type}, Config::sparse, 0};
  __shared__ i8 numbers[group_rows][block_inputs + 4];

  const Fields& first = p.parts[0].fields;
  const bool rows_are_near = first.packs_rows || first.line_bits == 32;
  for (int i = threadIdx.x; i < group_rows * block_inputs; i += group_threads) {
    const int row = rows_are_near ? i % group_rows : i / block_inputs;
    const int input = rows_are_near ? i / group_rows : i % block_inputs;
    numbers[row][input] = stored_number(p, blockIdx.y * group_rows + row, blockIdx.x * block_inputs + input);
  }
  __syncthreads();

  u32 words[layout.thread_words()];
  layout.pack(words, threadIdx.x, [&](int row, int input) { return numbers[row][input]; });
  u32* block = p.words + (i64{blockIdx.y} * gridDim.x + blockIdx.x) * layout.block_words();
  for (int i = 0; i < layout.thread_words(); ++i) block[threadIdx.x * layout.thread_words() + i] = words[i];
}

}  // namespace kjit::device
