// A layer's heads and keys, as the loader and the workers both cut them up.
#pragma once

#include "../attention/key_tile.cuh"
#include "../common/heads.cuh"
#include "block.cuh"

namespace kjit::device::megakernel {

template <class Spec>
struct AttentionShape {
  using Heads = HeadTile<bf16, Spec::head_dim, 1>;

  KJIT_CONSTANT int group = Spec::heads_per_block;
  KJIT_CONSTANT int outputs = Spec::kv_heads * group * Spec::head_dim;
  KJIT_CONSTANT int query_stride = Spec::head_dim * (Spec::gated ? 2 : 1);
  KJIT_CONSTANT int first_key = Spec::kv_heads * group * query_stride;
  KJIT_CONSTANT int key_to_value = Spec::kv_heads * Spec::head_dim;
  KJIT_CONSTANT int query_tiles = ceil_div(group, Heads::heads);

  // A stage holds tiles of keys, each followed by its values.
  KJIT_CONSTANT int tile_bytes = TileCopier<Spec>::tile_bytes;
  KJIT_CONSTANT int stage_tiles = larger(16384 / (2 * tile_bytes), 1);
  KJIT_CONSTANT int stage_bytes = 2 * stage_tiles * tile_bytes;

  /// Among all the rows of a layer's pages.
  static i64 row_of(const Block& block, const AttentionOperands& layer, int token, int head, u32 key) {
    const int* pages =
        layer.page_table + (lone_token ? 0 : block.p.tokens[token].sequence * block.p.table_pitch);
    return (i64{__ldg(pages + key / page_tokens)} * Spec::kv_heads + head) * page_tokens + key % page_tokens;
  }
};

/// Some of the keys that one token sees in one KV head.
struct KeyRun {
  int token;
  int head;
  int number;  // among the head's runs, of all tokens
  bool whole;  // it is the token's only one
  Share tiles;
};

/// All of a layer's. Every warp works them out, with a thread for each token. Sequences share the blocks by
/// their lengths, but a sequence alone has each of its tokens cut as in a pass of one, and so gets the same
/// bits.
template <class Spec>
class KeyRuns {
  KJIT_CONSTANT int blocks_per_head = larger(Config::blocks / Spec::kv_heads, 1);

 public:
  explicit KeyRuns(const Block& block) {
    const int token = lone_token ? 0 : fresh_lane();
    if (token < block.token_count()) {
      const int position = block.position_of(token);
      seen_.first = Spec::window > 0 ? max(position - Spec::window + 1, 0) / tile_keys : 0;
      seen_.count = position / tile_keys + 1 - seen_.first;
    }
    int takers = blocks_per_head;
    if (block.sequences() > 1) {
      const u32 all_tiles = __reduce_add_sync(all_lanes, seen_.count);
      takers = max(seen_.count / ((all_tiles - 1) / blocks_per_head + 1), 1U);
    }
    const KeySplit split{seen_.count, takers, larger(AttentionShape<Spec>::stage_tiles, attention_warps),
                         Spec::whole_tiles};
    size_ = split.size;
    runs_ = split.runs;
    end_ = lone_token ? runs_ : running_sum(runs_);
  }

  // The whole warp must call these.
  int count_of(int token) const { return of(token, runs_); }
  int first_of(int token) const { return of(token, end_ - runs_); }
  int most() const { return lone_token ? runs_ : __reduce_max_sync(all_lanes, runs_); }

  /// Calls `visit` with each of this block's. The last blocks are served first, since they have the fewest
  /// weights.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const u32 all = of(warp_size - 1, end_) * Spec::kv_heads;
#pragma unroll 1
    for (u32 item = Config::blocks - 1 - block_index(); item < all; item += Config::blocks) {
      const int number = item / Spec::kv_heads;
      const int token = lone_token ? 0 : __popc(__ballot_sync(all_lanes, end_ <= number));
      Share tiles = Share::of(of(token, seen_.count), of(token, size_), number - first_of(token));
      tiles.first += of(token, seen_.first);
      visit(KeyRun{token, static_cast<int>(item % Spec::kv_heads), number, count_of(token) == 1, tiles});
    }
  }

 private:
  static int of(int token, int value) { return lone_token ? value : __shfl_sync(all_lanes, value, token); }

  // Of this thread's token.
  Share seen_{};
  int size_;
  int runs_;
  int end_;
};

}  // namespace kjit::device::megakernel
