// The sequences of a recurrent op's call, for both the host compiler and NVRTC.
#pragma once

#include "../common/ragged.h"

namespace kjit::device {

enum : int {
  recurrent_chunk = 32,   // tokens
  most_single_steps = 6,  // more tokens are worth a chunk
};

/// How many of a sequence's tokens go in chunks, when its state is to be left after `kept`. The rest go one
/// by one.
constexpr int chunked_tokens(int kept, bool whole_chunks) {
  return whole_chunks ? kept / recurrent_chunk * recurrent_chunk : kept > most_single_steps ? kept : 0;
}

struct RecurrentSequence {
  Range tokens;  // none if it is padding
  int kept;      // the state is left as it was after so many
  int slot;
};

struct RecurrentBatch {
  constexpr RecurrentSequence operator[](int index) const {
    const Range tokens = ragged.tokens_of(index);
    const long long slot = slots.data != nullptr ? slots[index] : index;
    const int kept = keep.data != nullptr ? clamped(keep[index], 0, tokens.size()) : tokens.size();
    if (slot < 0 || slot >= slot_count) return {};
    return {tokens, kept, static_cast<int>(slot)};
  }

  /// If not, a kernel can find its sequence while the one before it still runs.
  constexpr bool is_on_device() const { return ragged.offsets.data != nullptr || keep.data != nullptr; }

  /// The slot that gets the state after a token that is not kept, or -1.
  constexpr int snapshot_of(int token) const {
    const long long slot = snapshots.data != nullptr ? snapshots[token] : -1;
    return slot >= 0 && slot < slot_count ? static_cast<int>(slot) : -1;
  }

  /// Likewise for any token of a sequence.
  constexpr int slot_after(const RecurrentSequence& sequence, int token) const {
    const int last_kept = sequence.tokens.begin + sequence.kept - 1;
    return token > last_kept ? snapshot_of(token) : token == last_kept ? sequence.slot : -1;
  }

  template <class T>
  constexpr T* state_row(int slot, long long outer, long long inner) const {
    return state.row<T>(outer, inner) + slot * slot_stride;
  }

  Ragged ragged;
  Indices slots;
  Indices keep;
  Indices snapshots;
  OutputRows state;  // of the first slot
  long long slot_stride;
  int slot_count;
};

}  // namespace kjit::device
