#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/math.hpp"
#include "core/parallel.hpp"
#include "ops/attention/decode_attention.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<DecodeAttentionSpec>;
using Numbers = std::vector<std::int64_t>;

/// All `keys` long; or spaced evenly in their logarithm from 1 to that; or, for a check, with the last empty
/// too.
Numbers lengths_for(std::int64_t batch, std::int64_t keys, bool ragged, bool with_empty) {
  Numbers lengths(static_cast<std::size_t>(batch), keys);
  for (std::int64_t i = 1; ragged && keys > 0 && i < batch; ++i) {
    lengths[i] = std::llround(std::pow(keys, 1 - static_cast<double>(i) / static_cast<double>(batch - 1)));
  }
  if (with_empty && batch > 2) lengths[batch / 2] = 0;
  return lengths;
}

/// Where each sequence's keys are. A contiguous cache counts as one page a sequence.
struct Placement {
  Placement(const Self::Spec& spec, const Numbers& lengths, std::int64_t keys)
      : rows{spec.page_size > 0 ? spec.page_size : keys},
        pages_each{spec.page_size > 0 ? ceil_div(keys, rows) : 1} {
    for (const std::int64_t length : lengths) pages += spec.page_size > 0 ? ceil_div(length, rows) : 1;
    if (spec.page_size > 0) pages += 2;  // that no sequence uses
    Numbers order(static_cast<std::size_t>(pages));
    std::iota(order.begin(), order.end(), 0);
    if (spec.page_size > 0) std::ranges::shuffle(order, std::mt19937{1});

    attended.resize(order.size());
    auto next = order.begin();
    for (const std::int64_t length : lengths) {
      for (std::int64_t first = 0, page = 0; page < pages_each; ++page, first += rows) {
        table.push_back(first < length || spec.page_size == 0 ? *next++ : -1);
        if (table.back() >= 0)
          attended[table.back()] = {spec.window > 0 ? length - spec.window - first : 0, length - first};
      }
    }
  }

  std::int64_t rows;
  std::int64_t pages_each;
  std::int64_t pages = 0;
  Numbers table;
  std::vector<std::pair<std::int64_t, std::int64_t>> attended;  // each page's range of rows
};

/// Normal values, and NaN wherever the op must not look.
Operand::Generator poisoned_cache(const Self::Spec& spec, const Placement& placement) {
  return [attended = placement.attended, rows = placement.rows, dim = spec.head_dim, heads = spec.kv_heads](
             std::int64_t index, double noise) {
    const std::int64_t row = index / dim % rows;
    const auto [first, end] = attended[index / dim / rows / heads];
    return row >= first && row < end ? noise : NAN;
  };
}

/// One KV head of one sequence.
class CachedHead {
 public:
  CachedHead(const Self::Spec& spec, const Inputs& inputs, std::size_t sequence, int head)
      : spec_{spec}, keys_{inputs.at("key_cache")}, values_{inputs.at("value_cache")}, head_{head} {
    const std::size_t batch = inputs.at("lengths").size();
    end = static_cast<std::int64_t>(inputs.at("lengths")[sequence]);
    begin = spec.window > 0 ? std::max<std::int64_t>(end - spec.window, 0) : 0;
    if (inputs.contains("key_scale")) key_scale = inputs.at("key_scale")[head];
    if (inputs.contains("value_scale")) value_scale = inputs.at("value_scale")[0];
    rows_ = spec.page_size > 0
                ? spec.page_size
                : static_cast<std::int64_t>(keys_.size() / batch) / spec.kv_heads / spec.head_dim;
    if (spec.page_size == 0) {
      pages_ = {static_cast<double>(sequence)};
    } else {
      const std::vector<double>& table = inputs.at("page_table");
      const std::size_t each = table.size() / batch;
      pages_.assign(table.data() + sequence * each, table.data() + (sequence + 1) * each);
    }
  }

  const double* key(std::int64_t index) const { return &keys_[offset(index)]; }
  const double* value(std::int64_t index) const { return &values_[offset(index)]; }

  std::int64_t begin;
  std::int64_t end;
  double key_scale = 1;
  double value_scale = 1;

 private:
  std::int64_t offset(std::int64_t index) const {
    return ((static_cast<std::int64_t>(pages_[index / rows_]) * spec_.kv_heads + head_) * rows_ +
            index % rows_) *
           spec_.head_dim;
  }

  const Self::Spec& spec_;
  const std::vector<double>& keys_;
  const std::vector<double>& values_;
  int head_;
  std::int64_t rows_;
  std::vector<double> pages_;
};

/// Fills one head's `output`, and returns its log-sum-exp.
Expected attend(const Self::Spec& spec, const double* query, const CachedHead& cache, Expected* output) {
  if (cache.begin == cache.end) return {-HUGE_VAL, 0};
  const double scale = *spec.scale * cache.key_scale;
  std::vector<double> scores;
  double score_slack = 0;
  for (std::int64_t key = cache.begin; key < cache.end; ++key) {
    double score = 0;
    double magnitude = 0;
    const double* row = cache.key(key);
    for (int i = 0; i < spec.head_dim; ++i) {
      score += query[i] * row[i] * scale;
      magnitude += std::abs(query[i] * row[i] * scale);
    }
    scores.push_back(spec.soft_cap > 0 ? spec.soft_cap * std::tanh(score / spec.soft_cap) : score);
    score_slack = std::max(score_slack, 8 * f32_roundoff * magnitude);
  }

  const double highest = std::ranges::max(scores);
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - highest);
  // Weights have 16 bits, and tensor cores cut off up to two roundings' worth twice for every 16 keys.
  const double relative_slack =
      2 * score_slack + 0x1p-16 + static_cast<double>(scores.size()) / 4 * f32_roundoff;
  for (std::int64_t key = cache.begin; key < cache.end; ++key) {
    const double weight = scores[key - cache.begin] / total * cache.value_scale;
    const double* row = cache.value(key);
    for (int i = 0; i < spec.head_dim; ++i) {
      output[i].value += weight * row[i];
      output[i].slack += std::abs(weight * row[i]) * relative_slack;
    }
  }
  return {highest + std::log(total), relative_slack};
}

}  // namespace

std::vector<Sample<DecodeAttentionSpec>> Self::samples() {
  using enum DType;
  const auto sizes = [](int batch, int keys) {
    return Sizes{{"batch", batch}, {"keys", keys}, {"ragged", 0}};
  };
  return {
      {{.query_heads = 32, .kv_heads = 8, .head_dim = 128}, sizes(1, 2048)},
      {{.dtype = f16, .query_heads = 28, .kv_heads = 4, .head_dim = 64, .page_size = 16}, sizes(150, 300)},
      {{.query_heads = 32, .kv_heads = 1, .head_dim = 128, .page_size = 1, .window = 100}, sizes(4, 333)},
      {{.query_heads = 8, .kv_heads = 2, .head_dim = 256, .scale = 0.1, .soft_cap = 30}, sizes(3, 3000)},
      {{.query_heads = 16, .kv_heads = 2, .head_dim = 128, .page_size = 64, .cache_dtype = e4m3},
       sizes(7, 2500)},
      {{.dtype = f16,
        .query_heads = 71,
        .kv_heads = 1,
        .head_dim = 72,
        .page_size = 4,
        .cache_dtype = e4m3,
        .batch_invariant = true},
       sizes(5, 900)},
      {{.dtype = f16, .query_heads = 3, .kv_heads = 3, .head_dim = 8}, sizes(2, 17)}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const std::int64_t batch = sizes.at("batch");
  const Numbers lengths =
      lengths_for(batch, sizes.at("keys"), with_options || sizes.at("ragged") != 0, with_options);
  const Placement placement{spec, lengths, sizes.at("keys")};
  const Dims heads{batch, spec.query_heads, spec.head_dim};
  const Dims cache{placement.pages, spec.kv_heads, placement.rows, spec.head_dim};
  const auto cached = with_options ? poisoned_cache(spec, placement) : normal;
  // Every other head has scores so far apart that a few keys take all the weight.
  const auto query = [dim = spec.head_dim](std::int64_t index, double noise) {
    return index / dim % 2 == 0 ? 8 * noise : noise;
  };

  Problem problem{
      .operands = {{"query", spec.dtype, heads, query},
                   {"key_cache", *spec.cache_dtype, cache, cached},
                   {"value_cache", *spec.cache_dtype, cache, cached},
                   {"output", spec.dtype, heads},
                   {"lengths", batch % 2 == 0 ? DType::i64 : DType::i32, {batch}, listed(lengths)}},
      .aligned_only = true};
  if (spec.page_size > 0) {
    problem.operands.push_back({"page_table",
                                batch % 3 == 0 ? DType::i64 : DType::i32,
                                {batch, placement.pages_each},
                                listed(placement.table)});
  }
  if (with_options) problem.operands.push_back({"lse", DType::f32, {batch, spec.query_heads}});
  if (with_options && spec.cache_dtype == DType::e4m3) {
    problem.operands.push_back({"key_scale", DType::f32, {spec.kv_heads}, cache_scale});
    problem.operands.push_back({"value_scale", DType::f32, {1}, cache_scale});
  }

  double keys = 0;
  for (const std::int64_t length : lengths)
    keys += static_cast<double>(spec.window > 0 ? std::min<std::int64_t>(length, spec.window) : length);
  problem.work = {2 * keys * spec.kv_heads * spec.head_dim * static_cast<double>(size_of(*spec.cache_dtype)),
                  4 * keys * spec.query_heads * spec.head_dim};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const std::vector<double>& query = inputs.at("query");
  std::vector<Expected> output(query.size());
  std::vector<Expected> lse(query.size() / spec.head_dim);
  parallel_for(lse.size(), [&](std::size_t row) {
    const int kv_head = static_cast<int>(row % spec.query_heads) / (spec.query_heads / spec.kv_heads);
    const CachedHead cache{spec, inputs, row / spec.query_heads, kv_head};
    lse[row] = attend(spec, &query[row * spec.head_dim], cache, &output[row * spec.head_dim]);
  });
  return {{"output", std::move(output)}, {"lse", std::move(lse)}};
}

}  // namespace kjit::ops
