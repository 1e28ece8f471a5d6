// The model's matrices and heads, as the loader and the workers both cut them up.
#pragma once

#include "../attention/key_tile.cuh"
#include "../common/heads.cuh"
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

struct AttentionShape {
  using Heads = HeadTile<bf16, Config::head_dim, 1>;

  KJIT_CONSTANT int group = Config::heads_per_block;
  KJIT_CONSTANT int outputs = Config::kv_heads * group * Config::head_dim;
  KJIT_CONSTANT int query_stride = Config::head_dim * (Config::gated_attention ? 2 : 1);
  KJIT_CONSTANT int first_key = Config::kv_heads * group * query_stride;
  KJIT_CONSTANT int first_value = first_key + Config::kv_heads * Config::head_dim;
  using In = MatrixShape<first_value + Config::kv_heads * Config::head_dim, Config::hidden>;
  using Out = MatrixShape<Config::hidden, outputs>;

  // A stage holds tiles of keys, each followed by its values.
  KJIT_CONSTANT int tile_bytes = TileCopier<Config>::tile_bytes;
  KJIT_CONSTANT int stage_tiles = stage_bytes / (2 * tile_bytes);

  KJIT_CONSTANT int query_tiles = ceil_div(group, Heads::heads);

  static KeyShare share(int position) {
    return {position / tile_keys + 1, larger(stage_tiles, attention_warps), Config::kv_heads, Config::blocks,
            block_index()};
  }
};

struct DeltaShape {
  KJIT_CONSTANT int outputs = Config::value_heads * Config::value_dim;
  KJIT_CONSTANT int first_key = Config::key_heads * Config::key_dim;
  KJIT_CONSTANT int first_value = 2 * first_key;
  KJIT_CONSTANT int channels = first_value + outputs;
  KJIT_CONSTANT int first_a = channels + outputs;
  KJIT_CONSTANT int first_b = first_a + Config::value_heads;
  using In = MatrixShape<round_up(first_b + Config::value_heads, 4), Config::hidden>;
  using Out = MatrixShape<Config::hidden, outputs>;
};

using MlpIn = MatrixShape<Config::intermediate, Config::hidden, true>;
using MlpOut = MatrixShape<Config::hidden, Config::intermediate>;
using Head = MatrixShape<round_up(Config::vocabulary, 2), Config::hidden>;

/// The two elements from `first` on of a bf16 vector.
inline u32 pair_at(const void* vector, i64 first) { return static_cast<const u32*>(vector)[first / 2]; }

inline bool attends(const Layer& layer) {
  return !Config::has_delta || (Config::has_attention && layer.attends);
}

}  // namespace kjit::device::megakernel
