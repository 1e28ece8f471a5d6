// What the attention ops' references share.
#pragma once

#include "kernels_src/common/ragged.h"
#include "ops/attention/cache.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

struct AttentionFields {
  static AttentionFields of(const auto& spec) {
    return {cached_dtype(spec), spec.kv_heads, spec.head_dim,     spec.page_size,
            *spec.scale,        spec.soft_cap, value_dim_of(spec)};
  }

  DType cached;
  int kv_heads;
  int head_dim;
  int page_size;
  double scale;
  double soft_cap;
  int value_dim;
};

/// Adds a batch's caches and lengths, and any page table and scales. `attended` has each sequence's keys that
/// may be read, up to its length; `with_options` makes all others NaN.
void add_cache(Problem& problem, const AttentionFields& fields, const std::vector<device::Range>& attended,
               std::int64_t capacity, bool with_options);

/// One KV head of one sequence.
class CachedHead {
 public:
  CachedHead(const AttentionFields& fields, const Inputs& inputs, std::size_t sequence, int head);

  int length() const { return length_; }

  /// The errors that an op's arithmetic is allowed.
  struct Slack {
    double of_score;   // for each unit of the magnitudes of its terms
    double of_weight;  // relative
    double smallest_weight = 0;
  };

  /// Fills one head's `output`, and returns its log-sum-exp.
  Expected attend(const double* query, device::Range keys, const Slack& slack, Expected* output) const;

 private:
  std::int64_t row_of(std::int64_t key) const;

  AttentionFields fields_;
  const std::vector<double>& keys_;
  const std::vector<double>& values_;
  int head_;
  int length_;
  std::int64_t rows_;
  std::vector<double> pages_;
  double key_scale_ = 1;
  double value_scale_ = 1;
};

}  // namespace kjit::ops
