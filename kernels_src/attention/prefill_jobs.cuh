// Cuts sequences into jobs, and hands them to blocks.
#pragma once

#include "../common/cluster.cuh"
#include "prefill_attention_params.h"

namespace kjit::device {

KJIT_CONSTANT int head_blocks = Config::query_heads / Config::heads_per_block;

/// The blocks of a pair take the same tokens and keys, for different heads.
KJIT_CONSTANT int job_sharers = Config::paired ? 2 : 1;

inline int rank_in_pair() { return blockIdx.x % job_sharers; }

inline int kv_head_of(int head) { return head / (Config::query_heads / Config::kv_heads); }

/// The keys that the token at `position` attends to, among `length`.
inline Range seen_from(int position, int length) {
  const int end = Config::causal ? position + 1 : Config::window > 0 ? position + Config::window : length;
  const int least = Config::first_key > 0 ? min(Config::first_key, max(position, 0)) : 0;
  return {Config::window > 0 ? max(position - Config::window + 1, least) : least, min(end, length)};
}

inline int first_head_of(const PrefillJob& job) { return job.head_block * Config::heads_per_block; }

/// A tile of keys, and whether the mask hides any of them.
struct JobTile {
  static JobTile listed(int entry) { return {entry >> 1, (entry & 1) != 0}; }
  int entry() const { return 2 * index + masked; }

  int index;
  bool masked;
};

/// A bias such as ALiBi's favours near keys. If they come first, the softmax seldom has to fade its sums.
inline int in_order_taken(Range tiles, int turn) {
  return Config::scores_by_key ? tiles.begin + tiles.end - 1 - turn : turn;
}

inline int tile_list_of(int job, int head_block) {
  return Config::masks_by_head ? job * head_blocks + head_block : job;
}
inline int* tile_list(const PrefillList& list, int number) {
  return list.tiles + i64{number} * list.tiles_pitch;
}

/// `turn` is among the job's `tiles`, or a little past them.
inline JobTile tile_at(const PrefillAttentionParams& p, const PrefillJob& job, int turn) {
  if constexpr (Config::masks)
    return JobTile::listed(tile_list(p.list, job.tile_list)[1 + min(turn, job.tiles.end - 1)]);
  return {in_order_taken(job.tiles, turn), false};
}

struct PrefillSequence {
  static PrefillSequence of(const PrefillAttentionParams& p, int index) {
    if (index >= p.batch) return {};
    return {p.ragged.tokens_of(index), index,
            p.lengths.data != nullptr ? clamped(p.lengths[index], 0, p.capacity) : p.capacity};
  }

  /// Tiles of keys start on multiples of their size, so no bit of a token's result depends on its neighbours.
  PrefillJob job(int tile, int tile_tokens) const {
    const int first = tokens.begin + tile * tile_tokens;
    const Range own{first, min(first + tile_tokens, tokens.end)};
    const auto position_of = [&](int token) { return length - (tokens.end - token); };
    const int begin = seen_from(position_of(own.begin), length).begin;
    const int end = max(seen_from(position_of(own.end - 1), length).end, begin + 1);
    const Range readable{max(begin & -Config::piece_keys, seen_from(position_of(tokens.begin), length).begin),
                         min(round_up(end, Config::piece_keys), length)};
    return {own,
            {begin / Config::tile_keys, ceil_div(end, Config::tile_keys)},
            readable,
            position_of(own.begin),
            index,
            unsplit,
            0,
            0,
            tokens.size() <= tile_tokens};
  }

  Range tokens;
  int index;
  int length;
};

/// In shared memory, from the thread that draws them to the others that load. None is two ahead.
struct Tickets {
  void initialize() const {
    if (Config::paired && threadIdx.x < 2) barrier(threadIdx.x).initialize(1);
  }

  Barrier barrier(int slot) const { return {shared_address(&barriers[slot])}; }

  u64 barriers[2];
  u32 numbers[2];
};

/// A block's jobs, for all of its `Threads` loading threads. The longest come first.
template <int Threads>
class JobQueue {
 public:
  JobQueue(const PrefillAttentionParams& p, Tickets& tickets) : p_{p}, tickets_{tickets} {}

  PrefillJob take() {
    if (listed()) return listed_job(round_ == 0 ? blockIdx.x : gridDim.x + shared_ticket() + rank_in_pair());
    // One sequence's jobs shrink evenly, so blocks that take them to and fro end together.
    const int ticket = round_ * gridDim.x + (round_ % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    const auto sequence = PrefillSequence::of(p_, 0);
    const int jobs = p_.ragged.offsets.data != nullptr ? ceil_div(sequence.tokens.size(), p_.tile_tokens)
                                                       : p_.list.most_jobs;
    if (ticket >= jobs * head_blocks) return {};
    PrefillJob job = sequence.job(jobs - 1 - ticket / head_blocks, p_.tile_tokens);
    // Under a bias some heads are quicker than others, so no block keeps to the same ones.
    job.head_block = (ticket + (Config::scores_by_key ? ticket / head_blocks : 0)) % head_blocks;
    return job;
  }

  /// Comes once between two `take`s. Late is better, since another block may be free sooner.
  void ask_for_next() {
    ++round_;
    if (listed() && draws()) ticket_ = atomicAdd(&p_.list.counts->taken, job_sharers);
    __syncwarp();  // or ptxas takes the copies for divergent, and issues them slowly
  }

 private:
  bool listed() const { return Config::masks || p_.list.counts != nullptr; }

  static bool draws() { return threadIdx.x % Threads == 0 && rank_in_pair() == 0; }

  u32 shared_ticket() const {
    u32& number = tickets_.numbers[round_ % 2];
    if constexpr (Config::paired) {
      const Barrier arrival = tickets_.barrier(round_ % 2);
      if (threadIdx.x % Threads == 0) arrival.arrive_expecting(sizeof(number));
#pragma unroll
      for (int rank = 0; rank < 2 && draws(); ++rank)
        arrival.send_to_block(rank, shared_address(&number), ticket_);
      __syncwarp();
      arrival.wait((round_ - 1) / 2 % 2);
    } else if constexpr (Threads == warp_size) {
      return __shfl_sync(all_lanes, ticket_, 0);
    } else {
      if (draws()) number = ticket_;
      sync_threads_at<3, Threads>();
    }
    return number;
  }

  PrefillJob listed_job(u32 ticket) const {
    const u32 index = ticket / head_blocks;
    const int place = min(index, p_.list.most_jobs - 1U);
    PrefillJob job = p_.list.jobs[place];
    job.head_block = ticket % head_blocks;
    if constexpr (Config::masks) {
      job.tile_list = tile_list_of(place, job.head_block);
      job.tiles = {0, *tile_list(p_.list, job.tile_list)};
    }
    return index < p_.list.counts->jobs ? job : PrefillJob{};
  }

  const PrefillAttentionParams& p_;
  Tickets& tickets_;
  int round_ = 0;
  u32 ticket_ = 0;
};

}  // namespace kjit::device
