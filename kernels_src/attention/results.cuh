// Where attention's results go: to the output, or through the workspace to the kernel that merges them.
#pragma once

#include "../common/dependent_launch.cuh"
#include "partial.cuh"
#include "schedule.cuh"

namespace kjit::device {

template <class Config>
class AttentionResults {
  KJIT_CONSTANT int dim = Config::head_dim;
  KJIT_CONSTANT int items_per_head = dim / 4;
  KJIT_CONSTANT int slot_floats = Config::query_heads * Config::record_floats;

 public:
  explicit AttentionResults(const DecodeAttentionParams& p) : p_{p} {}

  void finish(Partial total, int sequence, int head, int first_dim) const {
    if constexpr (Config::sinks) total.add_sink(p_.sinks[head]);
    constexpr int group = Config::query_heads / Config::kv_heads;
    const float scale = same_type<typename Config::Cached, e4m3> ? p_.value_scale[head / group] : 1;
    total.store_output(p_.output.row<typename Config::Element>(sequence, head) + first_dim, scale);
    if (first_dim == 0 && p_.lse.data != nullptr) *p_.lse.row<float>(sequence, head) = total.log_sum_exp();
  }

  float* record(i64 slot, int head) const {
    return static_cast<float*>(p_.workspace) + slot * slot_floats + head * Config::record_floats;
  }

  /// The second kernel. A block takes a slice (blockIdx.y) of one job's items, which it finds before it
  /// waits.
  void merge_job() const {
    const MergeJob job = MergeJob::find<Config>(p_, blockIdx.x);
    if (job.parts < 2) return wait_for_previous_kernel();
    constexpr int items = Config::query_heads * items_per_head;
    const int log_teams = log_lanes_for(job.parts);
    const int at_once = Config::merge_threads >> log_teams;
    // Each team of neighbouring threads reads whole cache lines of some of the parts.
    const int team = threadIdx.x / at_once;
    const int its_parts = (job.parts - team + (1 << log_teams) - 1) >> log_teams;
#pragma unroll 1
    for (int first = blockIdx.y * at_once; first < items; first += gridDim.y * at_once) {
      int item = min(first + static_cast<int>(threadIdx.x) % at_once, items - 1);
      const float* records = record(job.first_slot + team, item / items_per_head);
      wait_for_previous_kernel();
      Partial total = merge_partials<4>(its_parts, 1, [&](i64 part) {
        return Partial::load<dim>(records + (part << log_teams) * slot_floats, item % items_per_head * 4);
      });

      int place = threadIdx.x;
      if (log_teams > 0) total = merge_teams(total, log_teams, place);
      item = first + place;
      if (place < at_once && item < items)
        finish(total, job.sequence, item / items_per_head, item % items_per_head * 4);
    }
  }

 private:
  /// Sets `place` to the item whose total this thread has, or to one past them all.
  static Partial merge_teams(const Partial& own, int log_teams, int& place) {
    __shared__ float4 sums[Config::merge_threads];
    __shared__ float2 scales[Config::merge_threads];
    sums[threadIdx.x] = own.sum;
    scales[threadIdx.x] = {own.level, own.weight};
    __syncthreads();
    const int at_once = Config::merge_threads >> log_teams;
    const int log_lanes = log_lanes_for(1 << log_teams);
    place = threadIdx.x >> log_lanes;
    const Partial total =
        merge_partials<4>(place < at_once ? 1 << log_teams : 0, 1 << log_lanes, [&](int team) {
          const int from = team * at_once + place;
          return Partial{sums[from], scales[from].x, scales[from].y};
        });
    if (threadIdx.x % (1 << log_lanes) != 0) place = at_once;
    __syncthreads();
    return total;
  }

  const DecodeAttentionParams& p_;
};

}  // namespace kjit::device
