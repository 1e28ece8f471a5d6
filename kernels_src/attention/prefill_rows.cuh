// Where the results go of a thread's two rows of a job.
#pragma once

#include "../common/mma.cuh"
#include "prefill_plan.cuh"

namespace kjit::device {

/// Its group has so many `Dims` of their outputs.
template <class Outputs, int Dims>
class JobRows {
  using T = Config::Element;

 public:
  JobRows(const PrefillAttentionParams& p, const PrefillJob& job, int first_row, int first_dim = 0)
      : p_{p}, job_{job}, first_row_{first_row}, first_dim_{first_dim} {}

  /// `total_of(row)` gives its level and weight.
  template <class TotalOf>
  void store(const Outputs& outputs, const TotalOf& total_of) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Partial total = total_of(row);
      const int token = own_row(row) / Config::heads_per_block;
      const int head = first_head_of(job_) + own_row(row) % Config::heads_per_block;
      const bool present = token < job_.tokens.size();
      if (job_.slot == unsplit) {
        store_output(outputs, row, total, job_.tokens.begin + token, head, present);
      } else if (present) {
        store_record(outputs, row, total, record_of(p_.list, job_.slot, token, head));
      }
    }
  }

 private:
  int own_row(int which) const { return first_row_ + Outputs::row_of(0) + which * 8 + quad(); }

  void store_output(const Outputs& outputs, int row, Partial total, int token, int head, bool present) const {
    total.sum.x =
        same_type<Config::Cached, e4m3> ? p_.value_scale[kv_head_of(head)] : 1;  // fades as the sums would
    if constexpr (Config::sinks) total.add_sink(p_.sinks[head]);
    const float share = total.weight == 0 ? 0 : __fdividef(total.sum.x, total.weight);
    const auto pair = [&](int f) {
      return pack_pair<T>(outputs.fragments[f][2 * row] * share, outputs.fragments[f][2 * row + 1] * share);
    };
    u32* pairs = reinterpret_cast<u32*>(p_.output.row<T>(token, head) + first_dim_);
    constexpr int fragments = Dims / 8;
    // Neighbours swap halves, so that a quad writes a whole sector.
    const bool odd = quad_lane() % 2 == 1;
#pragma unroll
    for (int f = 0; f + 1 < fragments; f += 2) {
      const u32 got = __shfl_xor_sync(all_lanes, odd ? pair(f) : pair(f + 1), 1);
      const uint2 four = odd ? uint2{got, pair(f + 1)} : uint2{pair(f), got};
      if (present) *reinterpret_cast<uint2*>(pairs + 4 * (f + odd) + quad_lane() / 2 * 2) = four;
    }
    if (fragments % 2 == 1 && present) pairs[4 * (fragments - 1) + quad_lane()] = pair(fragments - 1);
    if (present && p_.lse.data != nullptr && quad_lane() == 0 && first_dim_ == 0)
      *p_.lse.row<float>(token, head) = total.log_sum_exp();
  }

  void store_record(const Outputs& outputs, int row, const Partial& total, float* record) const {
    auto* pairs = reinterpret_cast<float2*>(record);
#pragma unroll
    for (int f = 0; f < Dims / 8; ++f)
      pairs[first_dim_ / 2 + 4 * f + quad_lane()] = {outputs.fragments[f][2 * row],
                                                     outputs.fragments[f][2 * row + 1]};
    if (quad_lane() == 0 && first_dim_ == 0) pairs[Config::value_dim / 2] = {total.level, total.weight};
  }

  const PrefillAttentionParams& p_;
  const PrefillJob& job_;
  int first_row_;
  int first_dim_;
};

}  // namespace kjit::device
