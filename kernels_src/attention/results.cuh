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

 public:
  explicit AttentionResults(const DecodeAttentionParams& p) : p_{p} {}

  void finish(const Partial& total, int sequence, int head, int first_dim) const {
    constexpr int group = Config::query_heads / Config::kv_heads;
    const float scale = same_type<typename Config::Cached, e4m3> ? p_.value_scale[head / group] : 1;
    total.store_output(p_.output.row<typename Config::Element>(sequence, head) + first_dim, scale);
    if (first_dim == 0 && p_.lse.data != nullptr) *p_.lse.row<float>(sequence, head) = total.log_sum_exp();
  }

  float* record(i64 slot, int head) const {
    return static_cast<float*>(p_.workspace) + (slot * Config::query_heads + head) * Config::record_floats;
  }

  /// The second kernel. A block takes a slice (blockIdx.y) of one job's items, which it finds before it waits.
  void merge_job() const {
    const MergeJob job = MergeJob::find<Config>(p_, blockIdx.x);
    if (job.parts < 2) return wait_for_previous_kernel();
    constexpr int items = Config::query_heads * items_per_head;
    const int log_lanes = log_lanes_for(job.parts);
    const int at_once = Config::merge_threads >> log_lanes;
#pragma unroll 1
    for (int first = blockIdx.y * at_once; first < items; first += gridDim.y * at_once) {
      const int item = first + (threadIdx.x >> log_lanes);
      const int head = item / items_per_head;
      const int first_dim = item % items_per_head * 4;
      const float* records = record(job.first_slot, head);
      wait_for_previous_kernel();
      const Partial total = merge_partials<4>(item < items ? job.parts : 0, 1 << log_lanes, [&](i64 part) {
        return Partial::load<dim>(records + part * (Config::query_heads * Config::record_floats), first_dim);
      });
      if (item < items && threadIdx.x % (1 << log_lanes) == 0) finish(total, job.sequence, head, first_dim);
    }
  }

 private:
  const DecodeAttentionParams& p_;
};

}  // namespace kjit::device
