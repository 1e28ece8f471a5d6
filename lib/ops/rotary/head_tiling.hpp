// The host's side of kernels_src/common/heads.cuh.
#pragma once

#include <algorithm>
#include <vector>

#include <kjit/ops/rope.hpp>

#include "core/math.hpp"
#include "ops/definition.hpp"

namespace kjit::ops {

/// How one head is spread over a warp's threads.
class HeadShape {
 public:
  HeadShape(DType dtype, int dim)
      : chunk_size_{chunk_bytes / static_cast<int>(size_of(dtype))}, chunks_{ceil_div(dim, chunk_size_)} {}

  int lanes() const { return std::min(ceil_pow2(chunks_), warp_size); }
  int chunks_per_lane() const { return ceil_div(chunks_, lanes()); }
  int padded_dim() const { return padded_chunks() * chunk_size_; }

  /// An element's place in the table of kernels_src/common/rotary.cuh.
  int table_index(int element) const {
    return (element % chunk_size_ / 2 * padded_chunks() + element / chunk_size_) * 2 + element % 2;
  }

  /// How many warps one token's `heads` take.
  int tiles(int heads, int heads_per_thread) const {
    return ceil_div(heads, warp_size / lanes() * heads_per_thread);
  }

 private:
  int padded_chunks() const { return lanes() * chunks_per_lane(); }

  int chunk_size_;
  int chunks_;
};

void head_tuning_fields(auto& tuning, auto& visit) {
  visit("heads_per_thread", tuning.heads_per_thread, "1 to 8, and fewer for heads of more than 512 bytes");
  visit("warps", tuning.warps, "in a block: 1 to 8");
}

/// Checks `tuning` and fills in its defaults, for tensors of at least `heads` heads no wider than `widest`.
void resolve_head_tuning(HeadTuning& tuning, const HeadShape& widest, int heads);

std::vector<HeadTuning> head_tuning_candidates();

/// One warp for each tile.
LaunchConfig head_launch(const HeadTuning& tuning, std::int64_t tokens, int tiles_per_token);

}  // namespace kjit::ops
