// What the attention ops' references share.
#pragma once

#include "kernels_src/common/ragged.h"
#include "ops/attention/cache.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

struct AttentionFields {
  static AttentionFields of(const auto& spec) {
    return {cached_dtype(spec), spec.query_heads,   spec.kv_heads, spec.head_dim,   spec.page_size,
            *spec.scale,        value_dim_of(spec), spec.sinks,    spec.row_scales, ScoreSnippets::of(spec)};
  }

  DType cached;
  int query_heads;
  int kv_heads;
  int head_dim;
  int page_size;
  double scale;
  int value_dim;
  bool sinks;
  bool row_scales;
  ScoreSnippets snippets;
  bool rounds_rows = false;  // to bf16, once they have their own scales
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

  struct Row {
    double operator[](int dim) const {
      return rounded ? round_to(DType::bf16, stored[dim] * scale) : stored[dim] * scale;
    }

    const double* stored;
    double scale;
    bool rounded;
  };

  // Without the heads' scales.
  Row key(int position) const { return row(keys_, fields_.head_dim, position, 0); }
  Row value(int position) const { return row(values_, fields_.value_dim, position, 1); }

  double key_scale = 1;
  double value_scale = 1;

 private:
  Row row(const std::vector<double>& cache, int dim, std::int64_t key, int side) const;

  const AttentionFields& fields_;
  const std::vector<double>& keys_;
  const std::vector<double>& values_;
  int head_;
  int length_;
  std::int64_t rows_;
  std::size_t sequence_;
  const double* pages_ = nullptr;
  const double* row_scales_ = nullptr;
};

/// A query, and the errors that the op's arithmetic is allowed in its weights.
struct AttendingToken {
  std::size_t token;
  int sequence;
  int position;
  device::Range keys;
  double weight_slack;         // relative
  double smallest_weight = 0;  // relative to the largest, each with its value's own scale
};

/// The output and the lse. Other tokens' are unwritten.
Outputs attend_tokens(const AttentionFields& fields, const Inputs& inputs,
                      std::span<const AttendingToken> tokens);

}  // namespace kjit::ops
