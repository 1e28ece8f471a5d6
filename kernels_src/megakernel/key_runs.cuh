// A layer's heads and keys, as the loader and the workers both cut them up.
#pragma once

#include "../attention/key_tile.cuh"
#include "../common/heads.cuh"
#include "block.cuh"

namespace kjit::device::megakernel {

/// A KV head with more query heads than a block takes counts as several here.
template <class Spec>
struct AttentionShape {
  using Heads = HeadTile<bf16, Spec::head_dim, 1>;

  KJIT_CONSTANT int group = Spec::heads_per_block;
  KJIT_CONSTANT int outputs = Spec::kv_heads * group * Spec::head_dim;
  KJIT_CONSTANT int query_stride = Spec::head_dim * (Spec::gated ? 2 : 1);
  KJIT_CONSTANT int first_key = Spec::kv_heads * group * query_stride;
  KJIT_CONSTANT int key_to_value = Spec::stored_heads * Spec::head_dim;
  KJIT_CONSTANT int query_tiles = ceil_div(group, Heads::heads);

  // A stage holds tiles of keys, each followed by its values, and then any scales of their rows.
  KJIT_CONSTANT int tile_bytes = TileCopier<Spec>::tile_bytes;
  KJIT_CONSTANT int stage_tiles = larger(16384 / (2 * tile_bytes), 1);
  KJIT_CONSTANT int first_scale = 2 * stage_tiles * tile_bytes;
  KJIT_CONSTANT int stage_bytes = first_scale + row_scale_bytes<Spec>(stage_tiles);

  static int stored_head(u32 head) { return head / (Spec::kv_heads / Spec::stored_heads); }

  /// The last of the pass's tokens that one sees.
  static int last_seen(const Block& block, int token) {
    return Spec::causal || lone_token ? token : block.first_token_of(block.p.tokens[token].sequence + 1) - 1;
  }

  /// Among all the rows of a layer's pages.
  static i64 row_of(const Block& block, const AttentionOperands& layer, int token, int head, u32 key) {
    return (i64{block.page_of(layer.page_table, token, key)} * Spec::stored_heads + stored_head(head)) *
               page_tokens +
           key % page_tokens;
  }
};

/// Some of the keys that a few neighbouring tokens see in one KV head.
struct KeyRun {
  int token;  // the last of them
  int tokens;
  int head;
  int index;  // among that token's runs
  Share tiles;
};

/// All of a layer's. Every warp works them out, with a thread for each token. Sequences share the blocks by
/// their lengths, but a sequence alone has each of its tokens cut as in a pass of one, and so gets the same
/// bits. Tokens whose keys are cut alike into several runs take those together.
template <class Spec>
class KeyRuns {
  using Shape = AttentionShape<Spec>;
  KJIT_CONSTANT int blocks_per_head = larger(Config::blocks / Spec::kv_heads, 1);
  KJIT_CONSTANT int most_together = lone_token ? 1 : Spec::teams * Spec::team_tokens;

 public:
  explicit KeyRuns(const Block& block) {
    const int token = lone_token ? 0 : fresh_lane();
    const int earlier = token < block.token_count() ? block.earlier_than(token) : 0;
    if (token < block.token_count()) {
      seen_.first = Spec::window > 0 ? max(block.position_of(token) - Spec::window + 1, 0) / tile_keys : 0;
      seen_.count = block.position_of(Shape::last_seen(block, token)) / tile_keys + 1 - seen_.first;
    }
    int takers = blocks_per_head;
    if (block.sequences() > 1) {
      const u32 all_tiles = __reduce_add_sync(all_lanes, earlier % most_together == 0 ? seen_.count : 0);
      takers = min(max(seen_.count / ((all_tiles - 1) / blocks_per_head + 1), 1U), blocks_per_head);
    }
    const KeySplit split{seen_.count, takers, larger(Shape::stage_tiles, Spec::team_warps),
                         Spec::whole_tiles};
    size_ = split.size;
    runs_ = split.runs;
    end_ = items_end_ = lone_token ? runs_ : running_sum(runs_);
    if (most_together > 1 && block.sequences() < block.token_count() && most() > 1)
      join_neighbours(token, earlier);
  }

  // The whole warp must call these.
  int count_of(int token) const { return of(token, runs_); }
  int first_of(int token) const { return of(token, end_ - runs_); }
  int most() const { return lone_token ? runs_ : __reduce_max_sync(all_lanes, runs_); }

  /// Calls `visit` with each of this block's. The last blocks are served first, since they have the fewest
  /// weights.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const u32 all = of(warp_size - 1, items_end_) * Spec::kv_heads;
#pragma unroll 1
    for (u32 item = Config::blocks - 1 - block_index(); item < all; item += Config::blocks) {
      const int number = item / Spec::kv_heads;
      const int token = lone_token ? 0 : __popc(__ballot_sync(all_lanes, items_end_ <= number));
      const int index = number - of(token, items_end_ - runs_);
      Share tiles = Share::of(of(token, seen_.count), of(token, size_), index);
      tiles.first += of(token, seen_.first);
      visit(KeyRun{token, of(token, together_), static_cast<int>(item % Spec::kv_heads), index, tiles});
    }
  }

 private:
  static int of(int token, int value) { return lone_token ? value : __shfl_sync(all_lanes, value, token); }

  void join_neighbours(int token, int earlier) {
    const auto before = [](int value) { return __shfl_up_sync(all_lanes, value, 1); };
    const bool alike = (before(seen_.first) == seen_.first) & (before(size_) == size_) & (before(runs_) > 1);
    const u32 starts = __ballot_sync(all_lanes, earlier == 0 || runs_ <= 1 || !alike);
    together_ = (token - (31 - __clz(starts & ((2U << token) - 1)))) % most_together + 1;
    const bool is_last = together_ == most_together || (starts >> token & 2) != 0;
    items_end_ = running_sum(is_last ? runs_ : 0);
  }

  // Of this thread's token.
  Share seen_{};
  int size_;
  int runs_;
  int end_;
  int together_ = 1;  // with those before it
  int items_end_;     // of the runs that last tokens take for their neighbours
};

}  // namespace kjit::device::megakernel
