// Whole steps of a model in one launch, with a block on each multiprocessor. docs/megakernel.md has the plan.

#include "../matrix/roles.cuh"
#include "attention.cuh"
#include "ballot.cuh"
#include "delta.cuh"
#include "loader.cuh"

namespace kjit::device::megakernel {

inline void embed(Block& block, int token) {
  const Share share = MlpOut::share();
  if (2 * threadIdx.x >= share.count) return;
  const int first = share.first + 2 * threadIdx.x;
  block.residual = unpack_pair(pair_at(block.p.embedding, i64{token} * Config::hidden + first));
  send_pair(block, block.p.channels.hidden, first, block.residual);
}

inline void mlp(Block& block, const Layer& layer) {
  Packet* inner = block.p.channels.inner;
  block.run(Phase::mlp_in,
            [&] { project_into<MlpIn>(block, NormedHidden{layer.mlp_norm}, layer.mlp_in.bias, inner); });
  block.run(Phase::mlp_out, [&] {
    project_onto_hidden<MlpOut>(block, PlainInputs<Config::intermediate>{inner}, layer.mlp_out.bias);
  });
}

/// Stores the logits, and leaves each worker's best token in shared memory.
inline void head(Block& block) {
  u64 best = 0;
  project<Head>(block, NormedHidden{block.p.norm}, nullptr, [&](int first) {
    return [&block, &best, first](float2 logits) {
      *reinterpret_cast<float2*>(block.p.logits + first) = logits;
      best = max(best, standing(logits.x, first));
      if (first + 1 < Config::vocabulary) best = max(best, standing(logits.y, first + 1));
    };
  });
  best = best_in_warp(best);
  if (lane_index() == 0) block.shared.best[block.warp] = best;
}

inline void compute_step(Block& block, int token) {
  const KeyShare keys = AttentionShape::share(block.position);
  block.run(Phase::embed, [&] { embed(block, token); });
#pragma unroll 1
  for (const Layer& layer : block.shared.layers) {
    if (attends(layer)) {
      attention_mixer(block, layer, keys);
    } else {
      delta_mixer(block, layer);
    }
    mlp(block, layer);
  }
  block.run(Phase::head, [&] { head(block); });
}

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
    compute_step(block, token);
    block.step_done().arrive();
    if (last) return;
    block.token_chosen().wait(step % 2);
    token = block.shared.next_token;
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
    Loader{block}.load_step();
    ++block.position;
    if (reports && !last) ballot.ask_host(nanoseconds_now() - start);
    block.step_done().wait(step % 2);
    if (last) break;
    token = ballot.count(block.shared);
    if (lane_index() == 0) block.shared.next_token = token;
    block.token_chosen().arrive();
  }
  if (reports) *reinterpret_cast<int2*>(p.counters) = {block.position, block.position + 1};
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
  for (u32 i = threadIdx.x; i < sizeof shared.layers / sizeof(u64); i += block_threads)
    reinterpret_cast<u64*>(shared.layers)[i] = reinterpret_cast<const u64*>(p.layers)[i];
  const int token = p.token >= 0 ? p.token : *p.drawn;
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
