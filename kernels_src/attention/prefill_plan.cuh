// Before and after a batch's jobs. One block lists them from lengths that only the device knows, and cuts the
// keys of any that would hold the others up. Afterwards the parts of those are merged.
#pragma once

#include "../common/reduce.cuh"
#include "partial.cuh"
#include "prefill_jobs.cuh"

namespace kjit::device {

inline float* record_of(const PrefillList& list, int slot, int token, int head) {
  return list.records +
         ((i64{slot} * list.slot_tokens + token) * Config::query_heads + head) * (Config::value_dim + 4);
}

class PrefillPlanner {
 public:
  struct Shared {
    u64 tiles;
    u32 places[warp_size];  // for each class of length: its count of jobs, and then its next place
    u32 slots;
    u32 splits;
  };

  PrefillPlanner(const PrefillAttentionParams& p, Shared& shared) : p_{p}, shared_{shared} {}

  /// The list's order may differ from run to run, and changes no result.
  void run() {
    if (threadIdx.x == 0) shared_ = {};
    __syncthreads();
    if (p_.list.shares > 0) limit_ = fair_limit();
    for_each_job([&](const PrefillJob& job) { atomicAdd(&shared_.places[class_of(job)], parts_of(job)); });
    __syncthreads();
    if (threadIdx.x < warp_size) {
      const u32 own = shared_.places[threadIdx.x];
      const u32 end = running_sum(own);
      shared_.places[threadIdx.x] = end - own;
      if (threadIdx.x == warp_size - 1) *p_.list.counts = {min(end, p_.list.most_jobs)};
    }
    __syncthreads();
    for_each_job([&](const PrefillJob& job) { list(job); });
    __syncthreads();
    if (threadIdx.x == 0) p_.list.counts->splits = shared_.splits;
  }

 private:
  /// A thread takes a sequence of one job. A warp takes a longer one, so that jobs which read the same keys
  /// stay together.
  template <class Visit>
  void for_each_job(const Visit& visit) const {
    const int warps = blockDim.x / warp_size;
#pragma unroll 1
    for (int first = 0; first < p_.batch; first += blockDim.x) {
      const auto spread = PrefillSequence::of(p_, first + warp_index() + lane_index() * warps);
      auto sequence = PrefillSequence::of(p_, first + threadIdx.x);
      int tile = sequence.tokens.size() > 0 && sequence.tokens.size() <= p_.tile_tokens ? 0 : -1;
#pragma unroll 1
      for (u32 longer = __ballot_sync(all_lanes, spread.tokens.size() > p_.tile_tokens);;
           longer &= longer - 1) {
#pragma unroll 1
        for (; tile >= 0; tile -= warp_size) visit(sequence.job(tile, p_.tile_tokens));
        if (longer == 0) break;
        const auto next = [&](int value) { return __shfl_sync(all_lanes, value, __ffs(longer) - 1); };
        sequence = {
            {next(spread.tokens.begin), next(spread.tokens.end)}, next(spread.index), next(spread.length)};
        tile = ceil_div(sequence.tokens.size(), p_.tile_tokens) - 1 - lane_index();
      }
    }
  }

  int fair_limit() const {
    u64 tiles = 0;
    for_each_job([&](const PrefillJob& job) { tiles += job.tiles.size(); });
    tiles = across_lanes<1, warp_size>(tiles, Plus{});
    if (lane_index() == 0 && tiles > 0) atomicAdd(&shared_.tiles, tiles);
    __syncthreads();
    return min(shared_.tiles / p_.list.shares + 1, u64{no_limit});
  }

  /// A part's records cost about as much as a tile of keys does, unless it has few rows.
  int parts_of(const PrefillJob& job) const {
    const int least = job.tokens.size() * Config::heads_per_block <= 32 ? 2 : Config::latent ? 4 : 8;
    return job.tiles.size() <= limit_ ? 1 : ceil_div(job.tiles.size(), max(limit_, least));
  }

  int class_of(const PrefillJob& job) const { return __clz(job.tiles.size() / parts_of(job)); }

  void list(PrefillJob job) const {
    const int parts = parts_of(job);
    const u32 place = atomicAdd(&shared_.places[class_of(job)], parts);
    if (parts > 1) {
      job.slot = atomicAdd(&shared_.slots, parts);
      p_.list.splits[atomicAdd(&shared_.splits, 1)] = {job.tokens, {job.slot, job.slot + parts}};
    }
    const int size = job.tiles.size() / parts;
    const int longer = job.tiles.size() % parts;
    job.tiles.end = job.tiles.begin;
#pragma unroll 1
    for (int part = 0; part < parts; ++part, ++job.slot) {
      job.tiles = {job.tiles.end, job.tiles.end + size + (part < longer)};
      // Offsets that go backwards can make more jobs than there is room for.
      if (place + part < p_.list.most_jobs) p_.list.jobs[place + part] = job;
    }
  }

  KJIT_CONSTANT int no_limit = 1 << 30;

  const PrefillAttentionParams& p_;
  Shared& shared_;
  int limit_ = no_limit;  // on a job's tiles
};

/// The blocks are dealt out in turn to the splits, of which there are no more.
inline void merge_prefill_parts(const PrefillAttentionParams& p, u32 splits) {
  constexpr int items_per_head = Config::value_dim / 4;
  const PrefillSplit split = p.list.splits[blockIdx.x % splits];
  const int sharers = ceil_div(gridDim.x - blockIdx.x % splits, splits);
  const int items = split.tokens.size() * Config::query_heads * items_per_head;
  const int log_lanes = log_lanes_for(split.slots.size());
  const int at_once = prefill_merge_threads >> log_lanes;
#pragma unroll 1
  for (int first = blockIdx.x / splits * at_once; first < items; first += sharers * at_once) {
    const int item = first + (threadIdx.x >> log_lanes);
    const int token = item / items_per_head / Config::query_heads;
    const int head = item / items_per_head % Config::query_heads;
    const int first_dim = item % items_per_head * 4;
    Partial total = merge_partials<4>(item < items ? split.slots.size() : 0, 1 << log_lanes, [&](int part) {
      return Partial::load<Config::value_dim>(record_of(p.list, split.slots.begin + part, token, head),
                                              first_dim);
    });
    if (item >= items || threadIdx.x % (1 << log_lanes) != 0) continue;
    if constexpr (Config::sinks) total.add_sink(p.sinks[head]);
    total.store_output(p.output.row<Config::Element>(split.tokens.begin + token, head) + first_dim,
                       p.value_scale[kv_head_of(head)]);
    if (first_dim == 0 && p.lse.data != nullptr)
      *p.lse.row<float>(split.tokens.begin + token, head) = total.log_sum_exp();
  }
}

}  // namespace kjit::device
