// Which keys a thread's two rows of a job see, and what the snippets make of their scores.
#pragma once

#include "affine_bias.cuh"
#include "prefill_jobs.cuh"
#include "running_softmax.cuh"

namespace kjit::device {

struct Scoring : Config {
  KJIT_CONSTANT bool tilted = is_tilted<Config>;  // which takes one instruction for each score

  /// If not, a positive constant scales the scores along with the exponential.
  KJIT_CONSTANT bool scales_early = Config::scales_early || (changes_scores && !tilted);
  KJIT_CONSTANT float log2_scale = scales_early ? log2_e : Config::log2_scale;
};

template <class Scores>
class JobScores {
  using PerRow = Array<float, 2>;
  KJIT_CONSTANT int count = 4 * Scores::count;              // in a thread
  KJIT_CONSTANT float unit = log2_e / Scoring::log2_scale;  // of a bias, among the scores as they are held

  /// Tiles that are taken in order count from the job's first, which spares a register.
  KJIT_CONSTANT bool in_order = !Config::masks && !Config::scores_by_key;

 public:
  /// What is known of a tile without its scores.
  struct Tile {
    int index;
    bool clear;  // every row sees all its keys, but for the mask
    bool masked;
    Array<u32, ceil_div(count, 32)> hidden;  // by the mask: a bit for each score
    PerRow slopes;
  };

  JobScores(const PrefillAttentionParams& p, const PrefillJob& job, int first_row)
      : p_{p}, job_{job}, first_row_{first_row} {}

  /// For a turn that counts from 0. It can run while the scores are computed. Unless the tile `may_be_clear`,
  /// there is less code.
  Tile look_at(int turn, bool may_be_clear = true) const {
    const JobTile listed = in_order ? JobTile{turn} : tile_at(p_, job_, job_.tiles.begin + turn);
    Tile tile{listed.index, may_be_clear && clear_.holds(in_order ? listed.index : uniform(listed.index)),
              Config::masks && uniform(listed.masked)};
    const u64 hidden = tile.masked ? hidden_by_mask(tile.index) : 0;
#pragma unroll
    for (int word = 0; word < tile.hidden.size; ++word) tile.hidden[word] = hidden >> 32 * word;
#pragma unroll
    for (int row = 0; Scoring::tilted && row < 2; ++row) tile.slopes[row] = bias_of(tile, row).slope * unit;
    if constexpr (Config::scores_by_key) compute_by_now(fabsf(tile.slopes[0] + tile.slopes[1] + tile.clear));
    return tile;
  }

  /// Gives what is still to be added to each row's scores.
  PerRow adjust(Scores& scores, const Tile& tile) const {
    if (tile.clear) {
      change<false>(scores, tile);
    } else {
      change<true>(scores, tile);
      hide_unseen(scores, tile.index);
    }
    if (Config::masks && tile.masked) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (tile.hidden[i / 32] >> i % 32 & 1) scores.fragments[i / 4][i % 4] = hidden_score();
      }
    }
    return {bias_of(tile, 0).value * unit, bias_of(tile, 1).value * unit};
  }

 private:
  struct Place {
    int head;
    int query;
  };

  static constexpr int offset_of(int score) { return score / 4 * 8 + score % 2; }

  int origin() const { return in_order ? job_.tiles.begin : 0; }
  int own_first(int tile) const { return (origin() + tile) * Config::tile_keys + 2 * quad_lane(); }
  int last_or(int key) const { return min(key, max(job_.keys.end - 1, 0)); }
  int own_row(int which) const { return first_row_ + Scores::row_of(0) + which * 8 + quad(); }

  /// A row past the job's last token repeats that.
  Place place_of(int which) const {
    const int token = min(own_row(which) / Config::heads_per_block, job_.tokens.size() - 1);
    return {first_head_of(job_) + own_row(which) % Config::heads_per_block, max(job_.position + token, 0)};
  }

  /// Those whose keys every row sees, but for the mask.
  Range clear_tiles() const {
    const int begin = seen_from(job_.position + job_.tokens.size() - 1, job_.keys.end).begin;
    const int end = max(seen_from(job_.position, job_.keys.end).end, 0);
    return {hides_early_keys<Config> ? uniform(ceil_div(begin, Config::tile_keys) - origin()) : 0,
            uniform(end / Config::tile_keys - origin())};
  }

  u64 hidden_by_mask(int tile) const {
    u64 hidden = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += 16) {
      u32 bits = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const Place place = places_[i / 2 % 2];
        const int key = last_or(own_first(tile) + 2 * first + offset_of(i));
        bits |= Config::Mask::apply(for_mask_, sequence_, place.head, place.query, key) ? 0 : 1 << i;
      }
      hidden |= u64{bits} << first;
    }
    return hidden;
  }

  Bias bias_of(const Tile& tile, int row) const {
    return bias_at<Config>(for_score_, sequence_, places_[row].head, places_[row].query,
                           own_first(tile.index) + pivot(tile, row));
  }

  /// How far past the thread's first key the bias is taken: near the query, so the terms that matter are
  /// small.
  int pivot(const Tile& tile, int row) const {
    return tile.clear ? offset_of(count - 1)
                      : min(max(places_[row].query - own_first(tile.index), 0), offset_of(count - 1));
  }

  /// A tile at an `Edge` may have places past the last key.
  template <bool Edge>
  void change(Scores& scores, const Tile& tile) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = i / 2 % 2;
      float& score = scores.fragments[i / 4][i % 4];
      if constexpr (Scoring::scales_early) score *= scale_;
      if constexpr (Scoring::tilted) {
        score =
            fmaf(tile.slopes[row],
                 offset_of(i) - static_cast<float>(Edge ? pivot(tile, row) : offset_of(count - 1)), score);
      } else {
        const int key = own_first(tile.index) + offset_of(i);
        score = Config::Score::apply(for_score_, score, sequence_, places_[row].head, places_[row].query,
                                     Edge ? last_or(key) : key);
      }
    }
  }

  void hide_unseen(Scores& scores, int tile) const {
    const int first = (origin() + tile) * Config::tile_keys;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Range seen = seen_from(job_.position + own_row(row) / Config::heads_per_block, job_.keys.end);
      RunningSoftmax<Scoring>::hide_all_but(scores.fragments, row, {seen.begin - first, seen.end - first});
    }
  }

  const PrefillAttentionParams& p_;
  const PrefillJob& job_;
  int first_row_;
  Range clear_ = clear_tiles();
  float scale_ =
      Config::scale * (same_type<Config::Cached, e4m3> ? p_.key_scale[kv_head_of(first_head_of(job_))] : 1);
  SnippetTensors for_score_{Config::Score{}, p_.inputs};
  SnippetTensors for_mask_{Config::Mask{}, p_.inputs};
  int sequence_ = job_.sequence;
  Place places_[2] = {place_of(0), place_of(1)};
};

}  // namespace kjit::device
