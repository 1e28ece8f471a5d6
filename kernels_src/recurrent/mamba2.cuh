// Mamba-2's recurrence: in chunks on tensor cores for many tokens, and then token by token for what is left.

#include "../common/dependent_launch.cuh"
#include "mamba2_scan.cuh"

namespace kjit::device {

/// A warp for each strip of each sequence (blockIdx.y).
extern "C" __global__ void __launch_bounds__(Config::warps* warp_size)
    mamba2(const __grid_constant__ Mamba2Params p) {
  using Strip = MambaStrip<Config>;
  const u32 number = blockIdx.x * Config::warps + warp_index();
  const int head = number / Strip::per_head;
  const int row = number % Strip::per_head * mamba_step_rows;
  const int group = head / (Config::heads / Config::groups);
  allow_next_kernel();
  wait_for_previous_kernel();
  const RecurrentSequence sequence = p.batch[blockIdx.y];
  const int first = sequence.tokens.begin + chunked_tokens(sequence.kept, Config::batch_invariant);
  if (head >= Config::heads || first == sequence.tokens.end) return;

  Strip strip;
  strip.load(p.batch.state_row<float>(sequence.slot, head, row), p.batch.state.inner_stride);
  const MambaHead own{p.a_log, p.dt_bias, p.d, head};
#pragma unroll 1
  for (int token = first; token < sequence.tokens.end; ++token) {
    const Four<bf16> y =
        strip.step({p.x.row<const bf16>(token, head) + row, p.b.row<const bf16>(token, group),
                    p.c.row<const bf16>(token, group), p.dt.row<const bf16>(token, 0)[head]},
                   own);
    y.store_if(lane_index() < 2, p.y.row<bf16>(token, head) + row + 4 * lane_index());
    if (const int slot = p.batch.slot_after(sequence, token); slot >= 0)
      strip.store(p.batch.state_row<float>(slot, head, row), p.batch.state.inner_stride);
  }
}

/// A block for some rows of each head. Rows of the grid take the sequences in turn.
extern "C" __global__ void __launch_bounds__(Config::scan_warps* warp_size)
    mamba2_scan(const __grid_constant__ Mamba2Params p) {
  allow_next_kernel();
  wait_for_previous_kernel();
#pragma unroll 1
  for (int first = blockIdx.y; first < p.batch.ragged.sequences; first += warp_size * gridDim.y) {
    const int index = first + lane_index() * gridDim.y;
    const auto own = index < p.batch.ragged.sequences ? p.batch[index] : RecurrentSequence{};
    const int tokens = chunked_tokens(own.kept, Config::batch_invariant);
#pragma unroll 1
    for (u32 lanes = __ballot_sync(all_lanes, tokens > 0); lanes != 0; lanes &= lanes - 1) {
      const auto its = [&](int value) { return __shfl_sync(all_lanes, value, __ffs(lanes) - 1); };
      MambaScan<Config>{p, {its(own.tokens.begin), its(own.tokens.begin + tokens)}, its(own.slot)}.run();
    }
  }
}

}  // namespace kjit::device
