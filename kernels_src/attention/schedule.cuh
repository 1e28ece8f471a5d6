// Shares a ragged batch evenly among workers, from lengths that only the device knows.
//
// In one step, each warp of a block takes one tile of keys. Every sequence has at least one step. The batch's
// steps are laid end to end, and each worker takes an equal run of them. Every warp works this out for
// itself.
#pragma once

#include "../common/reduce.cuh"
#include "decode_attention_params.h"
#include "key_tile.cuh"
#include "partial.cuh"

namespace kjit::device {

/// A place in the batch's steps.
template <class Config>
class Cursor {
  KJIT_CONSTANT int step_keys = Config::warps * tile_keys;

 public:
  Cursor(const DecodeAttentionParams& p, int its_sequence, int its_step = 0)
      : sequence{its_sequence - 1}, next_length_{length_of(p, its_sequence)} {
    enter_next(p);
    step = its_step;
  }

  int begin_key() const {
    const int least = Config::first_key > 0 ? min(Config::first_key, max(end_key - 1, 0)) : 0;
    return Config::window > 0 ? max(end_key - Config::window, least) : least;
  }
  bool attends(int key) const { return (!hides_early_keys<Config> || key >= begin_key()) && key < end_key; }

  /// The first key of a warp's tile, so many steps `ahead`. Under a bias by key, near keys come first, so
  /// that the softmax seldom has to fade its sums.
  int tile(int warp, int ahead = 0) const {
    const int own = step + ahead;
    return origin() + (Config::scores_by_key && own < steps ? steps - 1 - own : own) * step_keys +
           warp * tile_keys;
  }

  void advance(const DecodeAttentionParams& p) {
    if (++step == steps) enter_next(p);
  }

  int sequence;
  int step;
  int steps;  // in this sequence
  int end_key;

 private:
  /// Past the batch's end there are only empty sequences.
  static int length_of(const DecodeAttentionParams& p, int index) {
    return index >= p.batch ? 0 : p.lengths.data != nullptr ? p.lengths.narrow(index) : p.capacity;
  }

  void enter_next(const DecodeAttentionParams& p) {
    end_key = min(max(next_length_, 0), p.capacity);
    steps = max(ceil_div(end_key - origin(), step_keys * Config::steps_per_unit), p.least_units) *
            Config::steps_per_unit;
    step = 0;
    next_length_ = length_of(p, ++sequence + 1);
  }

  /// Tiles start on multiples of their size, so none spans two large pages.
  int origin() const { return begin_key() & -tile_keys; }

  int next_length_;  // loaded early, since a load returns only after the copies that went before it
};

/// One worker's run of steps.
template <class Config>
struct Share {
  /// A run that lies past the sequence's end is one step with no keys, so that every block has a part to
  /// give.
  static Share of_sequence(const DecodeAttentionParams& p, int sequence, int worker, int workers) {
    const int steps = Cursor<Config>{p, sequence}.steps;
    const int size = ceil_div(steps, workers);
    return {size, worker * size, max(min(size, steps - worker * size), 1), sequence, 0};
  }

  static Share of_batch(const DecodeAttentionParams& p, int worker) {
    const int total = steps_before(p, p.batch);
    const int size = ceil_div(total / Config::steps_per_unit, p.workers) * Config::steps_per_unit;
    Share share{size, worker * size, min(size, total - worker * size)};
    if (share.count <= 0 || p.batch == 1) return share;
    if (p.lengths.data == nullptr) {
      const int each = Cursor<Config>{p, 0}.steps;
      share.sequence = share.begin / each;
      share.sequence_begin = share.sequence * each;
      return share;
    }

    // Find the 32 sequences that the run starts among, and then the one.
    const int lane = lane_index();
    for (;; share.sequence += warp_size) {
      const int steps = Cursor<Config>{p, share.sequence + lane}.steps;
      const int all = __reduce_add_sync(all_lanes, steps);
      if (share.sequence_begin + all <= share.begin) {
        share.sequence_begin += all;
        continue;
      }
      const bool before = share.sequence_begin + running_sum(steps) <= share.begin;
      share.sequence_begin += __reduce_add_sync(all_lanes, before ? steps : 0);
      share.sequence += __popc(__ballot_sync(all_lanes, before));
      return share;
    }
  }

  static int steps_before(const DecodeAttentionParams& p, int end) {
    if (p.lengths.data == nullptr || p.batch == 1) return end * Cursor<Config>{p, 0}.steps;
    int steps = 0;
#pragma unroll 8
    for (int sequence = lane_index(); sequence < end; sequence += warp_size)
      steps += Cursor<Config>{p, sequence}.steps;
    return __reduce_add_sync(all_lanes, steps);
  }

  int size;  // of every worker's run but the last
  int begin;
  int count;               // zero or less if there is nothing to do
  int sequence = 0;        // the one that holds `begin`
  int sequence_begin = 0;  // its first step
};

/// Where in the workspace a part goes that starts at `step` of the batch. A sequence's parts are neighbours.
template <class Config>
int slot_of(int worker, int sequence, int step) {
  return Config::batch_invariant ? step / Config::steps_per_unit : worker + sequence;
}

/// A sequence's parts in the workspace. With under two there is nothing to merge.
struct MergeJob {
  /// Job `index` is that sequence or, with fewer jobs than sequences, the one that that worker is first to go
  /// on with.
  template <class Config>
  static MergeJob find(const DecodeAttentionParams& p, int index) {
    const bool by_worker = p.jobs < p.batch;
    const auto share = Share<Config>::of_batch(p, by_worker ? index : 0);
    const int sequence = by_worker ? share.sequence : index;
    const int begin = by_worker ? share.sequence_begin : Share<Config>::steps_before(p, sequence);
    const int steps = Cursor<Config>{p, sequence}.steps;
    const int first_worker = begin / share.size;
    if (by_worker && (share.count <= 0 || first_worker != index - 1)) return {};
    const int parts = Config::batch_invariant ? steps / Config::steps_per_unit
                                              : (begin + steps - 1) / share.size - first_worker + 1;
    return {sequence, slot_of<Config>(first_worker, sequence, begin), parts};
  }

  int sequence;
  int first_slot;
  int parts;
};

}  // namespace kjit::device
