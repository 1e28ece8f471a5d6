// Whole steps of a model in one launch, with a block on each multiprocessor. docs/megakernel.md has the plan.

// clang-format off
#include "fresh_thread.cuh"
// clang-format on

#include "../matrix/roles.cuh"
#include "attention.cuh"
#include "ballot.cuh"
#include "embed.cuh"
#include "experts.cuh"
#include "gather.cuh"
#include "list.cuh"
#include "recurrence.cuh"
#include "screen.cuh"

namespace kjit::device::megakernel {

// The host writes this for each model: `Phases`, a PhaseList of its kinds.
#include "kinds.h"

inline bool is_last(const Block& block) {
  bool last = !lone_token || block.step + 1 == block.p.steps;
#pragma unroll
  for (const int end : block.p.end_tokens) last |= block.shared.token_ids[0] == end;
  return last;
}

/// Says whether another step follows.
inline bool await_token(const Block& block) {
  const bool last = is_last(block);
  block.step_done().arrive();
  if (last) return false;
  block.token_chosen().wait(block.step % 2);
  return block.shared.token_ids[0] != no_token;
}

/// The same for the first loader, which deals with the host and the other blocks.
inline bool choose_token(const Block& block) {
  const bool last = is_last(block);
  const Ballot ballot{block};
  if (block_index() == 0 && lane_index() == 0 && !last)
    ballot.ask_host(nanoseconds_now() - block.shared.start);
  block.step_done().wait(block.step % 2);
  if (last) return false;
  const int token = ballot.count(block.shared);
  if (lane_index() == 0) block.shared.token_ids[0] = token;
  __syncwarp();
  block.token_chosen().arrive();
  return token != no_token;
}

__forceinline__ void work(Block block) {
#pragma unroll 1
  for (bool going = true; going; ++block.step) {
    Phases{block}.for_each(
        [&]<class Kind>(const Kind& phase) { block.run(Kind::name, [&] { phase.work(block); }); });
    going = await_token(block);
  }
}

__forceinline__ void load(Block block) {
  const Params& p = block.p;
  const bool first = block.warp == workers;
  for (int map = lane_index(); map < Config::maps; map += warp_size) acquire_tensor_map(p.maps[map]);
  __syncwarp();
#pragma unroll 1
  for (bool going = true; going; ++block.step) {
    if (threadIdx.x == worker_threads && block_index() == 0 && is_drawn(p.tokens[0].id))
      live(p.mailbox->tokens[block.step]) = packet(p.last_phase, block.shared.token_ids[0]);
    Phases{block}.for_each([&](const auto& phase) { phase.load(block); });
    going = first ? choose_token(block) : await_token(block);
  }
  if (first && lane_index() == 0 && live(*p.gave_up) != 0) *p.spoilt = 1;
  finish_copies();
}

__forceinline__ void decode(const Params& p, Shared& shared) {
  const Block block{p, shared};
  block.ring.initialize();
  if (threadIdx.x == 0) {
    shared.start = nanoseconds_now();
    shared.span = p.timeline + block_index() - Config::blocks;
    block.step_done().initialize(block_threads - warp_size);
    block.token_chosen().initialize(warp_size);
    block.experts_chosen().initialize(block_threads);
  }
  publish_barriers();
  for (u32 i = threadIdx.x; i < Config::list_words; i += block_threads) shared.phases[i] = p.phases[i];
  const Token& own = p.tokens[min(threadIdx.x, block.token_count() - 1U)];
  const int token = resolved(own.id, p.drawn);
  if (lone_token && token == no_token) return;
  if (threadIdx.x < max_tokens) shared.token_ids[fresh_lane()] = token < p.vocabulary ? max(token, 0) : 0;
  if (Config::shifts && threadIdx.x < max_tokens) {
    shared.positions[fresh_lane()] = own.position + resolved(own.shift, p.drawn);
    shared.slots[fresh_lane()] = resolved(own.slot, p.drawn);
  }
  __syncthreads();
  if (warp_index() < workers) {
    if constexpr (hopper) take_registers<224>();
    work({p, shared});
  } else {
    if constexpr (hopper) keep_registers<56>();
    load({p, shared});
  }
}

extern "C" __global__ void __launch_bounds__(block_threads, 1)
    decode_steps(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) u8 memory[];
  static_assert(sizeof(Shared) <= Config::shared_bytes);
  decode(p, *reinterpret_cast<Shared*>(memory));
}

}  // namespace kjit::device::megakernel
