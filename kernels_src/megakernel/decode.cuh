// Whole steps of a model in one launch, with a block on each multiprocessor. docs/megakernel.md has the plan.

#include "../matrix/roles.cuh"
#include "attention.cuh"
#include "ballot.cuh"
#include "delta.cuh"
#include "embed.cuh"
#include "head.cuh"
#include "list.cuh"

namespace kjit::device::megakernel {

// The host writes this for each model: `Phases`, a PhaseList of its kinds.
#include "kinds.h"

inline bool is_last(const Params& p, int step, int token) {
  bool last = step + 1 == p.steps;
#pragma unroll
  for (const int end : p.end_tokens) last |= token == end;
  return last;
}

inline void work(Block block, int token) {
#pragma unroll 1
  for (int step = 0; token != no_token; ++step, ++block.position) {
    const bool last = is_last(block.p, step, token);
    Phases{block}.for_each(
        [&]<class Kind>(const Kind& phase) { block.run(Kind::name, [&] { phase.work(block); }); });
    block.step_done().arrive();
    if (last) return;
    block.token_chosen().wait(step % 2);
    token = block.shared.token;
  }
}

/// Loads for the workers, and deals with the host and the other blocks between steps.
inline void serve(Block block, int token) {
  const Params& p = block.p;
  const bool reports = block_index() == 0 && lane_index() == 0;
  const u64 start = nanoseconds_now();
#pragma unroll 1
  for (int step = 0; token != no_token; ++step) {
    const bool last = is_last(p, step, token);
    const Ballot ballot{block, step};
    if (reports && p.token < 0) live(p.mailbox->tokens[step]) = packet(p.last_phase, token);
    Phases{block}.for_each([&](const auto& phase) { phase.load(block); });
    ++block.position;
    if (reports && !last) ballot.ask_host(nanoseconds_now() - start);
    block.step_done().wait(step % 2);
    if (last) break;
    token = ballot.count(block.shared);
    if (lane_index() == 0) block.shared.token = token;
    block.token_chosen().arrive();
  }
  if (lane_index() == 0 && live(*p.gave_up) != 0) *p.spoilt = 1;
}

inline void decode(const Params& p, Shared& shared) {
  const Block block{p, shared};
  block.ring.initialize();
  if (threadIdx.x == 0) {
    block.step_done().initialize(worker_threads);
    block.token_chosen().initialize(warp_size);
  }
  publish_barriers();
  for (u32 i = threadIdx.x; i < Config::list_words; i += block_threads) shared.phases[i] = p.phases[i];
  const int token = p.token >= 0 ? p.token : *p.drawn;
  if (threadIdx.x == 0) shared.token = token;
  __syncthreads();
  if (warp_index() < workers) {
    take_registers<208>();
    work({p, shared}, token);
  } else {
    keep_registers<88>();
    if (warp_index() == workers) serve({p, shared}, token);
  }
}

extern "C" __global__ void __launch_bounds__(block_threads, 1)
    decode_steps(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) u8 memory[];
  static_assert(sizeof(Shared) <= Config::shared_bytes);
  decode(p, *reinterpret_cast<Shared*>(memory));
}

}  // namespace kjit::device::megakernel
