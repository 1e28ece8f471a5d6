// A thread's two rows of a job: which keys they see, and where their results go.
#pragma once

#include "prefill_plan.cuh"
#include "running_softmax.cuh"

namespace kjit::device {

/// Its group has so many `Dims` of their outputs.
template <class Outputs, int Dims>
class JobRows {
  using T = Config::Element;

 public:
  JobRows(const PrefillAttentionParams& p, const PrefillJob& job, int first_row, int first_dim = 0)
      : p_{p}, job_{job}, first_row_{first_row}, first_dim_{first_dim} {}

  /// The tiles whose keys every row sees, counted from the job's first.
  Range clear_tiles() const {
    const int begin = seen_from(job_.position + job_.tokens.size() - 1, job_.keys.end).begin;
    const int end = max(seen_from(job_.position, job_.keys.end).end, 0);
    return {hides_early_keys<Config> ? uniform(ceil_div(begin, Config::tile_keys) - job_.tiles.begin) : 0,
            uniform(end / Config::tile_keys - job_.tiles.begin)};
  }

  template <class Scores>
  void hide_unseen(Scores& scores, int tile) const {
    const int first = (job_.tiles.begin + tile) * Config::tile_keys;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Range seen = seen_from(job_.position + own_row(row) / Config::heads_per_block, job_.keys.end);
      RunningSoftmax<Config>::hide_all_but(scores.fragments, row, {seen.begin - first, seen.end - first});
    }
  }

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

  void store_output(const Outputs& outputs, int row, const Partial& total, int token, int head,
                    bool present) const {
    const float value_scale = same_type<Config::Cached, e4m3> ? p_.value_scale[kv_head_of(head)] : 1;
    const float share = total.weight == 0 ? 0 : __fdividef(value_scale, total.weight);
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
