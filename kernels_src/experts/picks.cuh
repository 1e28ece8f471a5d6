// Sorts the picks by their experts, and deals their tiles out to blocks.
#pragma once

#include "../common/reduce.cuh"
#include "experts_params.h"

namespace kjit::device {

inline int count_of(const Picks& picks) { return picks.tokens * Config::top_k; }

inline int expert_of(const Picks& picks, int pick) {
  const i64 expert = picks.chosen[pick / Config::top_k * picks.stride + pick % Config::top_k];
  return expert >= 0 && expert < Config::experts ? expert : nowhere;
}

inline int row_of(const Picks& picks, int pick) {
  return picks.rows != nullptr               ? picks.rows[pick]
         : expert_of(picks, pick) == nowhere ? nowhere
                                             : row_alignment * pick;
}

/// Every block counts all picks, and places a share of them. A thread keeps one expert's figures. The order
/// of an expert's rows may differ from run to run, and changes no result.
class PickSorter {
 public:
  struct Shared {
    int places[sort_threads];  // for each expert: its count of picks, and then its next row
    int of_warps[warp_size];
    int of_spans[warp_size];
  };

  PickSorter(const Picks& picks, Shared& shared) : picks_{picks}, shared_{shared} {
    shared.places[threadIdx.x] = 0;
    if (threadIdx.x < warp_size) shared.of_spans[threadIdx.x] = 0;
    __syncthreads();
  }

  void run() const {
    const int all = count_of(picks_);
    const int size = ceil_div(all, gridDim.x);
    const int begin = size * blockIdx.x;
    const Range share{min(begin, all), min(begin + size, all)};
    const int earlier = count({0, share.begin});
    const int own = count({share.begin, all});
    const int room = round_up(own, row_alignment);
    const int end = running_sum(room);
    if (lane_index() == warp_size - 1) shared_.of_warps[threadIdx.x / warp_size] = end;
    __syncthreads();
    const int first = end - room + sum_before(shared_.of_warps, warp_index());
    shared_.places[threadIdx.x] = first + earlier;
    __syncthreads();
#pragma unroll 1
    for (int pick = share.begin + threadIdx.x; pick < share.end; pick += sort_threads) {
      const int expert = expert_of(picks_, pick);
      const int row = expert == nowhere ? nowhere : atomicAdd(&shared_.places[expert], 1);
      picks_.rows[pick] = row;
      if (row != nowhere) picks_.sources[row] = pick / Config::top_k;
    }
    if (blockIdx.x == gridDim.x - 1) list_tiles({first, first + own});
  }

 private:
  /// Gives the thread's expert's count so far.
  int count(Range some) const {
    constexpr int depth = 8;
#pragma unroll 1
    for (int first = some.begin + threadIdx.x; first < some.end; first += depth * sort_threads) {
      Array<int, depth> experts;
#pragma unroll
      for (int i = 0; i < depth; ++i)
        experts[i] = expert_of(picks_, min(first + i * sort_threads, some.end - 1));
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        if (first + i * sort_threads < some.end && experts[i] != nowhere)
          atomicAdd(&shared_.places[experts[i]], 1);
      }
    }
    __syncthreads();
    const int so_far = shared_.places[threadIdx.x];
    __syncthreads();
    return so_far;
  }

  /// Of 32 values.
  static int sum_before(const int* values, int index) {
    const int own = values[lane_index()];
    return __shfl_sync(all_lanes, running_sum(own) - own, index);
  }

  /// The widest come first, so that blocks which take them in turn end together.
  void list_tiles(Range rows) const {
    const int tiles = ceil_div(rows.size(), picks_.tile_rows);
    const int span = round_up(ceil_div(max(rows.size(), 1), max(tiles, 1)), fragment_columns);
    const int order = max(widest_product - span, 0) / fragment_columns;
    const int among_equals = tiles > 0 ? atomicAdd(&shared_.of_spans[order], tiles) : 0;
    __syncthreads();
    const int first = sum_before(shared_.of_spans, order) + among_equals;
    const int all = __reduce_add_sync(all_lanes, shared_.of_spans[lane_index()]);
    if (threadIdx.x == 0) *picks_.tile_count = all;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const int earlier = tile / Bands::size * Bands::size;
      const int begin = rows.begin + earlier * span;
      picks_.bands[first + tile] = {static_cast<short>(threadIdx.x),
                                    static_cast<short>(span),
                                    first + earlier,
                                    {begin, min(begin + Bands::size * span, rows.end)}};
    }
  }

  const Picks& picks_;
  Shared& shared_;
};

/// One tile of an expert's weights, and one of its rows.
struct ExpertJob {
  /// For a whole warp.
  ExpertJob as_uniform() const {
    return {uniform(expert), uniform(down), {uniform(rows.begin), uniform(rows.end)}, alone};
  }

  int expert;
  int down;
  Range rows;
  bool alone;  // no other rows meet these weights
};

/// A block's jobs. Each is looked up while the one before it runs.
class ExpertJobs {
 public:
  ExpertJobs(const Picks& picks, const Divisor& down)
      : picks_{picks},
        down_{down},
        end_{(picks.bands != nullptr ? *picks.tile_count : count_of(picks)) * down},
        next_{band_of(blockIdx.x)} {}

  template <class Visit>
  void with_first(const Visit& visit) const {
    if (blockIdx.x < end_ && next_.expert != nowhere) visit(job_in(next_, blockIdx.x));
  }

  template <class Visit>
  void for_each(const Visit& visit) {
#pragma unroll 1
    for (int number = blockIdx.x; number < end_; number += gridDim.x) {
      const ExpertBand band = next_;
      next_ = band_of(number + gridDim.x);
      if (band.expert != nowhere) visit(job_in(band, number));
    }
  }

 private:
  ExpertBand band_of(int job) const {
    const int tile = min(job / down_, picks_.most_tiles - 1);
    if (picks_.bands != nullptr) return picks_.bands[tile];
    const int row = row_alignment * tile;
    return {static_cast<short>(expert_of(picks_, tile)), 1, tile, {row, row + 1}};
  }

  ExpertJob job_in(const ExpertBand& band, int number) const {
    const int within = number - band.first_tile * down_;
    if (band.rows.size() <= band.span) return {band.expert, within, band.rows, true};
    const int tiles = ceil_div(band.rows.size(), band.span);
    const int begin = band.rows.begin + within % tiles * band.span;
    return {band.expert, within / tiles, {begin, min(begin + band.span, band.rows.end)}, false};
  }

  const Picks& picks_;
  const Divisor& down_;
  int end_;
  ExpertBand next_;
};

}  // namespace kjit::device
