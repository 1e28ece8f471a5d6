// Attention in float64, for both ops.

#include <algorithm>
#include <cmath>

#include "core/parallel.hpp"
#include "ops/attention/cache_reference.hpp"
#include "ops/snippet_reference.hpp"

namespace kjit::ops {
namespace {

constexpr double hidden_at = -0x1p127;  // and below
constexpr std::size_t scores_at_once = 1 << 21;

/// One head of one token.
struct Row {
  const AttendingToken& token;
  int head;
  std::size_t first_score;
};

class Attender {
 public:
  Attender(const AttentionFields& fields, const Inputs& inputs)
      : fields_{fields},
        inputs_{inputs},
        lse_(inputs.at("query").size() / fields.head_dim, unwritten),
        output_(lse_.size() * fields.value_dim, unwritten) {}

  /// Rows wait for others, since a snippet is run for many at once.
  void add(const AttendingToken& token, int head) {
    rows_.push_back({token, head, scores_.size()});
    scores_.resize(scores_.size() + std::max(token.keys.size(), 0));
    if (scores_.size() >= scores_at_once) attend();
  }

  Outputs finish() {
    attend();
    return {{"output", std::move(output_)}, {"lse", std::move(lse_)}};
  }

 private:
  void attend() {
    parallel_for(rows_.size(), [&](std::size_t i) { score(rows_[i]); });
    if (!fields_.snippets.score.empty()) run_score();
    if (!fields_.snippets.mask.empty()) run_mask();
    parallel_for(rows_.size(), [&](std::size_t i) { weigh(rows_[i]); });
    rows_.clear();
    scores_.clear();
  }

  std::size_t place_of(const Row& row) const { return row.token.token * fields_.query_heads + row.head; }

  std::span<Expected> scores_of(const Row& row) {
    return std::span{scores_}.subspan(row.first_score, std::max(row.token.keys.size(), 0));
  }

  CachedHead cache_of(const Row& row) const {
    return {fields_, inputs_, static_cast<std::size_t>(row.token.sequence),
            row.head / (fields_.query_heads / fields_.kv_heads)};
  }

  void score(const Row& row) {
    const CachedHead cache = cache_of(row);
    const double* query = &inputs_.at("query")[place_of(row) * fields_.head_dim];
    const double scale = fields_.scale * cache.key_scale;
    const double cap =
        fields_.snippets.score.empty() ? fields_.snippets.soft_cap : 0;  // or the snippet has it
    double largest_terms = 0;
    for (int key = row.token.keys.begin; Expected & score : scores_of(row)) {
      const CachedHead::Row stored = cache.key(key++);
      double terms = 0;
      for (int i = 0; i < fields_.head_dim; ++i) {
        const double term = query[i] * stored[i] * scale;
        score.value += term;
        terms += std::abs(term);
      }
      if (cap > 0) score.value = cap * std::tanh(score.value / cap);
      largest_terms = std::max(largest_terms, terms);
    }
    for (Expected& score : scores_of(row)) score.slack = 8 * f32_roundoff * largest_terms;
  }

  /// Calls `visit(score, its snippets' indices)` for each.
  void for_each_score(const auto& visit) {
    for (const Row& row : rows_) {
      for (int key = row.token.keys.begin; const Expected& score : scores_of(row))
        visit(score, std::array{row.token.sequence, row.head, row.token.position, key++});
    }
  }

  void run_score() {
    std::vector<Expected> arguments;
    for_each_score([&](const Expected& score, const auto& indices) {
      arguments.push_back(score);
      for (const int index : indices) arguments.push_back({static_cast<double>(index)});
    });
    scores_ = run_within_slack(inputs_.run_snippet, "Score", arguments, 5, {0, 1});
  }

  void run_mask() {
    std::vector<double> arguments;
    for_each_score([&](const Expected& /*score*/, const auto& indices) {
      arguments.insert(arguments.end(), indices.begin(), indices.end());
    });
    const std::vector<double> seen = inputs_.run_snippet("Mask", arguments, 4);
    for (std::size_t i = 0; i < seen.size(); ++i) {
      if (seen[i] == 0) scores_[i] = {-HUGE_VAL};
    }
  }

  void weigh(const Row& row) {
    const std::span<Expected> scores = scores_of(row);
    const double sink = fields_.sinks ? inputs_.at("sinks")[row.head] : -HUGE_VAL;
    Expected* output = &output_[place_of(row) * fields_.value_dim];
    std::fill_n(output, fields_.value_dim, Expected{});
    double highest = sink;
    for (Expected& score : scores) {
      if (score.value <= hidden_at) score = {-HUGE_VAL};
      highest = std::max(highest, score.value);
    }
    lse_[place_of(row)] = {highest};
    if (highest == -HUGE_VAL) return;

    double total = std::exp(sink - highest);
    double doubt = fields_.sinks ? total * 4 * f32_roundoff * std::abs(sink) : 0;  // of the total
    for (Expected& score : scores) {
      score.value = std::exp(score.value - highest);
      total += score.value;
      doubt += score.value * score.slack;
    }
    const CachedHead cache = cache_of(row);
    double largest = 0;
    for (int key = row.token.keys.begin; const Expected& weight : scores)
      largest = std::max(largest, weight.value * cache.value(key++).scale);
    for (int key = row.token.keys.begin; const auto [weight, slack] : scores) {
      const CachedHead::Row stored = cache.value(key++);
      const double smallest = row.token.smallest_weight * (fields_.row_scales ? largest / stored.scale : 1);
      const double relative = slack + doubt / total + row.token.weight_slack;
      for (int i = 0; i < fields_.value_dim; ++i) {
        const double value = stored[i] * cache.value_scale / total;
        output[i].value += weight * value;
        output[i].slack += std::abs(value) * (weight * relative + smallest);
      }
    }
    // Weights are summed before they are rounded.
    const double sum_slack = 0x1p-16 + static_cast<double>(scores.size()) / 4 * f32_roundoff;
    lse_[place_of(row)] = {highest + std::log(total), 2 * doubt / total + sum_slack};
  }

  const AttentionFields& fields_;
  const Inputs& inputs_;
  std::vector<Expected> lse_;
  std::vector<Expected> output_;
  std::vector<Row> rows_;
  std::vector<Expected> scores_;
};

}  // namespace

Outputs attend_tokens(const AttentionFields& fields, const Inputs& inputs,
                      std::span<const AttendingToken> tokens) {
  Attender attender{fields, inputs};
  for (const AttendingToken& token : tokens) {
    for (int head = 0; head < fields.query_heads; ++head) attender.add(token, head);
  }
  return attender.finish();
}

}  // namespace kjit::ops
