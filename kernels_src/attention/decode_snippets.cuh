// A block's calls of the snippets, in decoding. No index leaves the call's sizes.
#pragma once

#include "../common/mma.cuh"
#include "../common/ragged.h"
#include "affine_bias.cuh"
#include "schedule.cuh"

namespace kjit::device {

enum class Sight { none, some, all };  // of a tile's keys, as far as the mask goes

template <class Config>
class DecodeSnippets {
  using Score = typename Config::Score;
  using Mask = typename Config::Mask;

 public:
  /// A `head` below counts from the block's first.
  DecodeSnippets(const DecodeAttentionParams& p, const Cursor<Config>& at, Range heads)
      : for_score_{Score{}, p.inputs},
        for_mask_{Mask{}, p.inputs},
        heads_{heads},
        sequence_{at.sequence},
        query_{max(at.end_key - 1, 0)} {
    // Now, since a load among the tiles would wait for all the copies before it.
#pragma unroll
    for (int own = 0; own < biases_.size; ++own)
      biases_[own] = bias_at<Config>(for_score_, sequence_, own_head(own), query_, query_);
  }

  /// For the thread's `own`th head.
  float score(float scaled, int own, int key) const {
    if constexpr (is_tilted<Config>)
      return scaled + fmaf(biases_[own].slope, key - query_, biases_[own].value);
    return Score::apply(for_score_, scaled, sequence_, own_head(own), query_, min(key, query_));
  }

  bool sees(int head, int key) const {
    return Mask::apply(for_mask_, sequence_, head_at(head), query_, min(key, query_));
  }

  Sight sight_of(int first_key) const {
    bool some = false;
    bool all = true;
#pragma unroll 1
    for (int head = 0; head < (Config::masks_by_head ? heads_.size() : 1); ++head) {
#pragma unroll
      for (int row = 0; row < tile_keys; ++row) {
        const bool seen = sees(head, first_key + row);
        some |= seen;
        all &= seen;
      }
    }
    return all ? Sight::all : some ? Sight::some : Sight::none;
  }

 private:
  int head_at(int head) const { return min(heads_.begin + head, heads_.end - 1); }
  int own_head(int own) const { return head_at(own / 2 * 8 + 2 * quad_lane() + own % 2); }

  SnippetTensors for_score_;
  SnippetTensors for_mask_;
  Range heads_;
  int sequence_;
  int query_;
  Array<Bias, 2 * ceil_div(Config::heads_per_block, 8)> biases_;
};

/// What the mask leaves of a warp's tiles. Each lane looks at one, for the next 32 steps.
template <class Config>
class TileSights {
 public:
  explicit TileSights(Range heads) : heads_{heads} {}

  /// Of a tile that has keys.
  Sight of(const DecodeAttentionParams& p, const Cursor<Config>& at, int warp) {
    if constexpr (!Config::masks) return Sight::all;
    if (at.sequence != sequence_ || at.step >= first_step_ + warp_size) {
      sequence_ = at.sequence;
      first_step_ = at.step;
      own_ = DecodeSnippets<Config>{p, at, heads_}.sight_of(at.tile(warp, lane_index()));
    }
    return Sight{__shfl_sync(all_lanes, static_cast<int>(own_), at.step - first_step_)};
  }

 private:
  Range heads_;
  int sequence_ = -1;
  int first_step_ = 0;
  Sight own_{};
};

}  // namespace kjit::device
