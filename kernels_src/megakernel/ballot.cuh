// The end of a step: the blocks agree on the next token, and on whether to go on. A loader does this,
// since it is idle by then.
#pragma once

#include "../common/standing.cuh"
#include "exchange.cuh"

namespace kjit::device::megakernel {

/// A launch takes every multiprocessor, so other streams wait for it. Its first step may take longer.
KJIT_CONSTANT u64 max_launch_nanoseconds = 10'000'000;

inline u64 nanoseconds_now() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

class Ballot {
  KJIT_CONSTANT int verdict = Config::blocks;  // its place comes after each block's best token

 public:
  explicit Ballot(const Block& block)
      : p_{block.p},
        step_{block.step},
        number_{p_.last_phase + step_ + 1},
        places_{p_.channels[ballots_channel] + step_ % 2 * 2 * (verdict + 1)} {}

  /// By one thread of the grid, so that all blocks hear the same. The launch has run for `nanoseconds`.
  void ask_host(u64 nanoseconds) const {
    const Packet allowed = live(p_.mailbox->allowed_steps);
    const bool has_time = nanoseconds * (step_ + 2) < max_launch_nanoseconds * (step_ + 1);
    send(places_ + 2 * verdict, number_,
         u64{has_time && phase_of(allowed) == p_.last_phase && step_ + 1 < bits_of(allowed)});
  }

  /// The fences let the next step's loader see this one's keys.
  int count(const Shared& shared) const {
    const u64 own = best_in_warp(shared.best[lane_index() % workers]);
    __threadfence();
    if (lane_index() == 0) send(places_ + 2 * block_index(), number_, own);
    const auto got = receive<u64, ceil_div(verdict + 1, warp_size)>(p_, number_, [&](int i) {
      return i * warp_size + lane_index() <= verdict ? places_ + 2 * (i * warp_size + lane_index()) : nullptr;
    });
    __threadfence();
    u64 best = 0;
#pragma unroll
    for (int i = 0; i < got.size; ++i) {
      if (i * warp_size + lane_index() < verdict) best = max(best, got[i]);
    }
    best = best_in_warp(best);
    const bool allowed = __shfl_sync(all_lanes, got[verdict / warp_size], verdict % warp_size) != 0;
    return allowed && live(*p_.gave_up) == 0 ? token_of(best) : no_token;
  }

 private:
  const Params& p_;
  int step_;
  u32 number_;
  Packet* places_;
};

}  // namespace kjit::device::megakernel
