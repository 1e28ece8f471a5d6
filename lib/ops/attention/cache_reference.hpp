// What the attention ops' references share.
#pragma once

#include "kernels_src/common/ragged.h"
#include "ops/attention/cache.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

struct AttentionFields {
  static AttentionFields of(const auto& spec) {
    return {cached_dtype(spec), spec.query_heads,   spec.kv_heads, spec.head_dim,          spec.page_size,
            *spec.scale,        value_dim_of(spec), spec.sinks,    ScoreSnippets::of(spec)};
  }

  DType cached;
  int query_heads;
  int kv_heads;
  int head_dim;
  int page_size;
  double scale;
  int value_dim;
  bool sinks;
  ScoreSnippets snippets;
};

/// Adds a batch's caches and lengths, and any page table, scales, sinks and snippets' tensors. `attended` has
/// each sequence's keys that may be read, up to its length; `with_options` makes all others NaN.
void add_cache(Problem& problem, const AttentionFields& fields, const std::vector<device::Range>& attended,
               std::int64_t capacity, bool with_options);

/// One KV head of one sequence.
class CachedHead {
 public:
  CachedHead(const AttentionFields& fields, const Inputs& inputs, std::size_t sequence, int head);

  int length() const { return length_; }

  // As stored.
  const double* key(int position) const { return &keys_[row_of(position) * fields_.head_dim]; }
  const double* value(int position) const { return &values_[row_of(position) * fields_.value_dim]; }

  double key_scale = 1;
  double value_scale = 1;

 private:
  std::int64_t row_of(std::int64_t key) const;

  const AttentionFields& fields_;
  const std::vector<double>& keys_;
  const std::vector<double>& values_;
  int head_;
  int length_;
  std::int64_t rows_;
  std::size_t sequence_;
  const double* pages_ = nullptr;
};

/// A query, and the errors that the op's arithmetic is allowed in its weights.
struct AttendingToken {
  std::size_t token;
  int sequence;
  int position;
  device::Range keys;
  double weight_slack;  // relative
  double smallest_weight = 0;
};

/// The output and the lse. Other tokens' are unwritten.
Outputs attend_tokens(const AttentionFields& fields, const Inputs& inputs,
                      std::span<const AttendingToken> tokens);

}  // namespace kjit::ops
