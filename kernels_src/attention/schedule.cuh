// Shares a ragged batch evenly among workers, from lengths that only the device knows.
//
// In one step, each warp of a block takes one tile of keys. Every sequence has at least one step. The batch's
// steps are laid end to end, and each worker takes an equal run of them. Every warp works this out for
// itself.
#pragma once

#include "../common/types.cuh"
#include "../ops/decode_attention_params.h"

namespace kjit::device {

KJIT_CONSTANT int tile_keys = 16;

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

  int begin_key() const { return Config::window > 0 ? max(end_key - Config::window, 0) : 0; }
  bool attends(int key) const { return (Config::window == 0 || key >= begin_key()) && key < end_key; }

  /// The first key of a warp's tile.
  int tile(int warp) const { return origin() + step * step_keys + warp * tile_keys; }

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

  static Share of_batch(const DecodeAttentionParams& p, int worker, int workers) {
    if (p.lengths.data == nullptr || p.batch == 1) {
      const int each = Cursor<Config>{p, 0}.steps;
      Share share = of_total(each * p.batch, worker, workers);
      share.sequence = share.begin / each;
      share.sequence_begin = share.sequence * each;
      return share;
    }

    const int lane = threadIdx.x % warp_size;
    int total = 0;
#pragma unroll 8
    for (int sequence = lane; sequence < p.batch; sequence += warp_size)
      total += Cursor<Config>{p, sequence}.steps;
    Share share = of_total(__reduce_add_sync(all_lanes, total), worker, workers);
    if (share.count <= 0) return share;

    // Find the 32 sequences that the run starts among, and then the one.
    for (;; share.sequence += warp_size) {
      const int steps = Cursor<Config>{p, share.sequence + lane}.steps;
      const int all = __reduce_add_sync(all_lanes, steps);
      if (share.sequence_begin + all <= share.begin) {
        share.sequence_begin += all;
        continue;
      }
      const bool before = share.sequence_begin + running_sum(steps, lane) <= share.begin;
      share.sequence_begin += __reduce_add_sync(all_lanes, before ? steps : 0);
      share.sequence += __popc(__ballot_sync(all_lanes, before));
      return share;
    }
  }

  static Share of_total(int total, int worker, int workers) {
    const int size = ceil_div(total / Config::steps_per_unit, workers) * Config::steps_per_unit;
    return {size, worker * size, min(size, total - worker * size)};
  }

  static int running_sum(int value, int lane) {
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
      const int earlier = __shfl_up_sync(all_lanes, value, distance);
      if (lane >= distance) value += earlier;
    }
    return value;
  }

  int size;  // of every worker's run but the last
  int begin;
  int count;               // zero or less if there is nothing to do
  int sequence = 0;        // the one that holds `begin`
  int sequence_begin = 0;  // its first step
};

}  // namespace kjit::device
