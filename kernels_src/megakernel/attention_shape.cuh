// A layer's heads and keys, as the loader and the workers both cut them up.
#pragma once

#include "../attention/key_tile.cuh"
#include "../common/heads.cuh"
#include "shapes.cuh"

namespace kjit::device::megakernel {

template <class Spec>
struct AttentionShape {
  using Heads = HeadTile<bf16, Spec::head_dim, 1>;

  KJIT_CONSTANT int group = Spec::heads_per_block;
  KJIT_CONSTANT int outputs = Spec::kv_heads * group * Spec::head_dim;
  KJIT_CONSTANT int query_stride = Spec::head_dim * (Spec::gated ? 2 : 1);
  KJIT_CONSTANT int first_key = Spec::kv_heads * group * query_stride;
  KJIT_CONSTANT int first_value = first_key + Spec::kv_heads * Spec::head_dim;
  KJIT_CONSTANT int query_tiles = ceil_div(group, Heads::heads);

  // A stage holds tiles of keys, each followed by its values.
  KJIT_CONSTANT int tile_bytes = TileCopier<Spec>::tile_bytes;
  KJIT_CONSTANT int stage_tiles = stage_bytes / (2 * tile_bytes);

  static KeyShare share(int position) {
    const int unseen = Spec::window > 0 ? max(position - Spec::window + 1, 0) / tile_keys : 0;
    KeyShare own{position / tile_keys + 1 - unseen, larger(stage_tiles, attention_warps), Spec::kv_heads,
                 Config::blocks, block_index()};
    own.tiles.first += unseen;
    return own;
  }

  /// Among all the rows of a layer's pages.
  static i64 row_of(const AttentionOperands& layer, int head, u32 key) {
    return (i64{__ldg(layer.page_table + key / page_tokens)} * Spec::kv_heads + head) * page_tokens +
           key % page_tokens;
  }
};

}  // namespace kjit::device::megakernel
