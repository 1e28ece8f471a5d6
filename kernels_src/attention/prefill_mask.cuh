// Lists the tiles of keys that a mask leaves each job. A block takes a job (blockIdx.x), for a block of heads
// (blockIdx.y) if the mask tells them apart, and its warps take tiles.
#pragma once

#include "../common/dependent_launch.cuh"
#include "prefill_jobs.cuh"

namespace kjit::device {

KJIT_CONSTANT int hidden_tile = -1;

/// A lane takes a few keys. Indices past the end repeat the last, which changes no answer.
inline int entry_for_tile(const SnippetTensors& tensors, const PrefillJob& job, int tile) {
  bool some = false;
  bool all = true;
#pragma unroll 1
  for (int head = 0; head < (Config::masks_by_head ? Config::heads_per_block : 1); ++head) {
#pragma unroll 1
    for (int first = 0; first < job.tokens.size(); first += 8) {
#pragma unroll
      for (int i = 0; i < 8 * Config::tile_keys / warp_size; ++i) {
        const int query = job.position + min(first + i % 8, job.tokens.size() - 1);
        const int key = min(tile * Config::tile_keys + i / 8 * warp_size + lane_index(), job.keys.end - 1);
        const bool seen =
            Config::Mask::apply(tensors, job.sequence, first_head_of(job) + head, max(query, 0), max(key, 0));
        some |= seen;
        all &= seen;
      }
    }
  }
  return __any_sync(all_lanes, some) ? JobTile{tile, !__all_sync(all_lanes, all)}.entry() : hidden_tile;
}

/// By a warp, in place. Gives how many stay.
inline int drop_hidden(int* entries, int count) {
  int kept = 0;
  for (int first = 0; first < count; first += warp_size) {
    const int entry = first + lane_index() < count ? entries[first + lane_index()] : hidden_tile;
    const u32 stay = __ballot_sync(all_lanes, entry != hidden_tile);
    if (entry != hidden_tile) entries[kept + __popc(stay & ((1U << lane_index()) - 1))] = entry;
    kept += __popc(stay);
  }
  return kept;
}

extern "C" __global__ void __launch_bounds__(prefill_mask_threads)
    prefill_attention_mask(const __grid_constant__ PrefillAttentionParams p) {
  allow_next_kernel();
  wait_for_previous_kernel();
  if (blockIdx.x >= p.list.counts->jobs) return;
  PrefillJob job = p.list.jobs[blockIdx.x];
  job.head_block = blockIdx.y;
  const SnippetTensors tensors{Config::Mask{}, p.inputs};
  int* list = tile_list(p.list, tile_list_of(blockIdx.x, blockIdx.y));
#pragma unroll 1
  for (int turn = warp_index(); turn < job.tiles.size(); turn += prefill_mask_threads / warp_size) {
    const int entry = entry_for_tile(tensors, job, in_order_taken(job.tiles, job.tiles.begin + turn));
    if (lane_index() == 0) list[1 + turn] = entry;
  }
  __syncthreads();
  if (warp_index() != 0) return;
  const int kept = drop_hidden(list + 1, job.tiles.size());
  if (lane_index() != 0) return;
  list[0] = max(kept, 1);  // a job that sees nothing still has zeros to store
  if (kept == 0) list[1] = JobTile{job.tiles.begin, true}.entry();
}

}  // namespace kjit::device
