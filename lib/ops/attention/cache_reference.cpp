#include "ops/attention/cache_reference.hpp"

#include <numeric>
#include <random>

#include "core/math.hpp"
#include "ops/snippet_reference.hpp"

namespace kjit::ops {
namespace {

/// Where each sequence's keys are. A contiguous cache counts as one page a sequence.
struct Placement {
  Placement(int page_size, const std::vector<device::Range>& sequences, std::int64_t capacity)
      : rows{page_size > 0 ? page_size : capacity}, pages_each{page_size > 0 ? ceil_div(capacity, rows) : 1} {
    for (const device::Range keys : sequences) pages += page_size > 0 ? ceil_div(keys.end, page_size) : 1;
    if (page_size > 0) pages += 2;  // that no sequence uses
    Numbers order(static_cast<std::size_t>(pages));
    std::iota(order.begin(), order.end(), 0);
    if (page_size > 0) std::ranges::shuffle(order, std::mt19937{1});

    attended.resize(order.size());
    auto next = order.begin();
    for (const device::Range keys : sequences) {
      for (std::int64_t first = 0, page = 0; page < pages_each; ++page, first += rows) {
        table.push_back(first < keys.end || page_size == 0 ? *next++ : -1);
        if (table.back() >= 0) attended[table.back()] = {keys.begin - first, keys.end - first};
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
Operand::Generator poisoned_cache(const AttentionFields& fields, const Placement& placement, int dim) {
  return [attended = placement.attended, rows = placement.rows, dim, heads = fields.kv_heads](
             std::int64_t index, double noise) {
    const std::int64_t row = index / dim % rows;
    const auto [first, end] = attended[index / dim / rows / heads];
    return row >= first && row < end ? noise : NAN;
  };
}

}  // namespace

void add_cache(Problem& problem, const AttentionFields& fields, const std::vector<device::Range>& attended,
               std::int64_t capacity, bool with_options) {
  const Placement placement{fields.page_size, attended, capacity};
  const auto batch = std::ssize(attended);
  Numbers lengths;
  for (const device::Range keys : attended) {
    lengths.push_back(keys.end);
    problem.work.bytes += 1.0 * keys.size() * fields.kv_heads * (fields.head_dim + fields.value_dim) *
                          static_cast<double>(size_of(fields.cached));
  }
  std::vector<Operand>& operands = problem.operands;
  for (const auto& [name, dim] : {std::pair{"key_cache", fields.head_dim}, {"value_cache", fields.value_dim}})
    operands.push_back({name,
                        fields.cached,
                        {placement.pages, fields.kv_heads, placement.rows, dim},
                        with_options ? poisoned_cache(fields, placement, dim) : normal});
  operands.push_back({"lengths", batch % 2 == 0 ? DType::i64 : DType::i32, {batch}, listed(lengths)});
  if (fields.page_size > 0)
    operands.push_back({"page_table",
                        batch % 3 == 0 ? DType::i64 : DType::i32,
                        {batch, placement.pages_each},
                        listed(placement.table)});
  if (with_options && fields.cached == DType::e4m3) {
    operands.push_back({"key_scale", DType::f32, {fields.kv_heads}, cache_scale});
    operands.push_back({"value_scale", DType::f32, {1}, cache_scale});
  }
  if (fields.row_scales) {
    // The values' scales span more than f16 does.
    const auto scale = [noise_of = with_options ? poisoned_cache(fields, placement, 2) : normal](
                           std::int64_t index, double noise) {
      return std::exp2(noise_of(index, noise) * (index % 2 == 0 ? 0.5 : 6));
    };
    operands.push_back(
        {"row_scales", DType::bf16, {placement.pages, fields.kv_heads, placement.rows, 2}, scale});
  }
  if (fields.sinks)
    operands.push_back({"sinks", DType::f32, {fields.query_heads}, [](std::int64_t /*head*/, double noise) {
                          return 3 + 3 * noise;
                        }});
  add_snippet_inputs(problem, fields.snippets.inputs, std::max(capacity, batch),
                     with_options && batch % 2 == 1);
}

CachedHead::CachedHead(const AttentionFields& fields, const Inputs& inputs, std::size_t sequence, int head)
    : fields_{fields},
      keys_{inputs.at("key_cache")},
      values_{inputs.at("value_cache")},
      head_{head},
      sequence_{sequence} {
  const std::size_t batch = inputs.contains("lengths") ? inputs.at("lengths").size() : 1;
  rows_ = fields.page_size > 0
              ? fields.page_size
              : static_cast<std::int64_t>(keys_.size() / batch) / fields.kv_heads / fields.head_dim;
  length_ =
      inputs.contains("lengths") ? static_cast<int>(inputs.at("lengths")[sequence]) : static_cast<int>(rows_);
  if (inputs.contains("key_scale")) key_scale = inputs.at("key_scale")[head];
  if (inputs.contains("value_scale")) value_scale = inputs.at("value_scale")[0];
  if (fields.row_scales) row_scales_ = inputs.at("row_scales").data();
  if (fields.page_size > 0)
    pages_ = inputs.at("page_table").data() + sequence * (inputs.at("page_table").size() / batch);
}

CachedHead::Row CachedHead::row(const std::vector<double>& cache, int dim, std::int64_t key, int side) const {
  const auto page = pages_ != nullptr ? static_cast<std::int64_t>(pages_[key / rows_])
                                      : static_cast<std::int64_t>(sequence_);
  const std::int64_t index = (page * fields_.kv_heads + head_) * rows_ + key % rows_;
  return {&cache[index * dim], fields_.row_scales ? row_scales_[2 * index + side] : 1, fields_.rounds_rows};
}

}  // namespace kjit::ops
