// A prompt's tokens read each key many times, so a cache in FP8 is widened for them once.

#include "../common/chunk.cuh"
#include "../common/dependent_launch.cuh"
#include "../common/fp8.cuh"
#include "widen.h"

using namespace kjit::device;

/// A block for each page of a row of the table, for each head's keys and values, and for each sequence.
extern "C" __global__ void __launch_bounds__(widen_threads)
    widen_pages(const __grid_constant__ WidenParams p) {
  allow_next_kernel();
  const int sequence = blockIdx.z;
  const int first = blockIdx.x * page_tokens;
  const int length = p.lengths[sequence];
  const int cached = length - (p.offsets[sequence + 1] - p.offsets[sequence]);
  if (first >= length || (p.window > 0 && first + page_tokens <= cached - p.window + 1)) return;
  if (first + page_tokens > cached) wait_for_previous_kernel();  // all else is older than the latest product

  const int heads = gridDim.y / 2;
  const bool is_value = blockIdx.y >= heads;
  const auto first_row = [&](const int* table) {
    return (i64{table[sequence * p.table_pitch + blockIdx.x]} * heads + blockIdx.y % heads) * page_tokens;
  };
  const u32 row_chunks = p.head_dim / 8;
  const i64 row = first_row(p.table);
  const uint2* from = static_cast<const uint2*>(p.narrow[is_value]) + row * row_chunks;
  auto* to = static_cast<Chunk<bf16>*>(p.wide[is_value]) + first_row(p.wide_table) * row_chunks;
  const u32 chunks = min(length - first, page_tokens) * row_chunks;
  const float head_scale = p.head_scales != nullptr ? p.head_scales[blockIdx.y] : 0;
  constexpr int depth = 8;  // of the loads under way
  for (u32 own = threadIdx.x; own < chunks; own += depth * widen_threads) {
    uint2 bytes[depth];
    u32 scales[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i) {
      const u32 chunk = min(own + i * widen_threads, chunks - 1);
      bytes[i] = from[chunk];
      scales[i] = p.row_scales != nullptr ? p.row_scales[row + chunk / row_chunks] : 0;
    }
#pragma unroll
    for (int i = 0; i < depth; ++i) {
      const float2 both = unpack_pair(scales[i]);
      const float scale = head_scale + (is_value ? both.y : both.x);
      const uint4 wide = widen_eight<bf16>(bytes[i]);
      const auto scaled = [scale](u32 pair) {
        return pack_pair<bf16>(unpack_pair(pair).x * scale, unpack_pair(pair).y * scale);
      };
      if (own + i * widen_threads < chunks)
        store_whole(reinterpret_cast<bf16*>(to + own + i * widen_threads),
                    Chunk<bf16>{scaled(wide.x), scaled(wide.y), scaled(wide.z), scaled(wide.w)});
    }
  }
}
