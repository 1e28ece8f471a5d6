#include <algorithm>
#include <array>
#include <cmath>

#include "core/parallel.hpp"
#include "kernels_src/common/row_scale.h"
#include "ops/norm/rms_norm.hpp"
#include "ops/rotary/qkv_postprocess.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<QkvPostprocessSpec>;

/// Queries, keys or values.
struct Part {
  std::string name;
  int heads;
  int dim;
  std::int64_t packed_offset;
  bool normalized;
  NormWeight weight;
  bool rotated;

  std::size_t width() const { return static_cast<std::size_t>(heads) * dim; }
  bool has_weight() const { return normalized && weight != NormWeight::none; }
};

std::array<Part, 3> parts_of(const Self::Spec& spec) {
  const PackedRow row{spec};
  return {{{"query", spec.query_heads, spec.head_dim, 0, spec.normalize_query, spec.weight, true},
           {"key", spec.kv_heads, spec.head_dim, row.key, spec.normalize_key, spec.weight, true},
           {"value", spec.kv_heads, *spec.value_head_dim, row.value, spec.normalize_value, NormWeight::none,
            false}}};
}

std::vector<Expected> reference_part(const Self::Spec& spec, const Part& part, const Inputs& inputs) {
  const bool packed = inputs.contains("packed");
  const std::vector<double>& source = inputs.at(packed ? "packed" : part.name + "_in");
  const std::size_t stride = packed ? PackedRow{spec}.width : part.width();
  const double* weight = part.has_weight() ? inputs.at(part.name + "_weight").data() : nullptr;
  const Rotary rotary{spec};
  const std::vector<double> frequencies = rotary.frequencies();

  std::vector<Expected> result(source.size() / stride * part.width());
  parallel_for(source.size() / stride, [&](std::size_t token) {
    const std::span x{&source[token * stride + (packed ? part.packed_offset : 0)], part.width()};
    const std::span y{&result[token * part.width()], part.width()};
    for (std::size_t i = 0; i < x.size(); ++i) y[i] = {x[i], 0};
    for (std::size_t head = 0; part.normalized && head < x.size(); head += part.dim) {
      normalize_row(x.subspan(head, part.dim), weight, part.weight, spec.epsilon, &y[head]);
    }
    if (!part.rotated) return;
    // The op rounds between its two steps. Where arithmetic could tip that rounding, either way is right.
    for (Expected& element : y) {
      const double low = round_to(spec.dtype, element.value - element.slack);
      const double high = round_to(spec.dtype, element.value + element.slack);
      element = {(low + high) / 2, (high - low) / 2};
    }
    rotary.rotate(y, frequencies, position_of(inputs, token));
    if (part.name != "query" || spec.query_growth == 0) return;
    const double periods = std::floor(std::max(1.0 * position_of(inputs, token), 0.0) / spec.growth_period);
    for (Expected& element : y)
      element = times(times(element, 1), 1 + spec.query_growth * std::log1p(periods));
  });
  return result;
}

constexpr std::int64_t rows_per_page = 4;

std::int64_t pages_for(std::int64_t tokens) { return tokens / rows_per_page + 2; }

/// Last to first, with a gap. Two tokens fall outside the cache.
double slot_of(std::int64_t token, std::int64_t tokens) {
  if (token == 3 || token == 5)
    return token == 3 ? -1 : static_cast<double>(pages_for(tokens) * rows_per_page);
  return static_cast<double>(tokens - token);
}

bool is_cached(const Self::Spec& spec, const Part& part) { return spec.write_cache && part.name != "query"; }

/// Of one head, before it is rounded.
Expected row_scale_of(std::span<const Expected> head) {
  Expected largest{};
  for (const Expected& element : head)
    largest = {std::max(largest.value, std::abs(element.value)), std::max(largest.slack, element.slack)};
  return {device::row_scale_for(static_cast<float>(largest.value)),
          (largest.slack + f32_roundoff * largest.value) / 256};
}

/// Puts a part's heads in its cache, and their scales among those of the rows.
void store_in_cache(const Self::Spec& spec, const Part& part, const Inputs& inputs, Outputs& outputs) {
  const std::vector<double>& slots = inputs.at("slots");
  const std::int64_t slot_count = pages_for(std::ssize(slots)) * rows_per_page;
  const auto scales = inputs.find(part.name + "_scale");
  std::vector<Expected>& cache = outputs[part.name + "_cache"];
  cache.resize(slot_count * part.width(), {NAN});
  if (spec.row_scales) outputs["row_scales"].resize(slot_count * part.heads * 2, {NAN});
  for (std::size_t i = 0; i < slots.size() * part.heads; ++i) {
    const auto slot = static_cast<std::int64_t>(slots[i / part.heads]);
    if (slot < 0 || slot >= slot_count) continue;
    const std::size_t row =
        (slot / rows_per_page * part.heads + i % part.heads) * rows_per_page + slot % rows_per_page;
    const auto head = std::span{outputs.at(part.name)}.subspan(i * part.dim, part.dim);
    Expected scale{scales == inputs.end() ? 1 : scales->second[i % part.heads]};
    if (spec.row_scales) {
      scale = outputs["row_scales"][2 * row + (part.name == "value" ? 1 : 0)] = row_scale_of(head);
      scale.slack += half_ulp(spec.dtype, scale.value + scale.slack);
    }
    std::ranges::transform(head, &cache[row * part.dim], [&](Expected element) {
      if (spec.cache_dtype != DType::e4m3) return element;
      const double magnitude = std::abs(element.value) + element.slack;
      const double slack = element.slack + half_ulp(spec.dtype, magnitude) +
                           (2 * f32_roundoff + scale.slack / scale.value) * magnitude;
      return Expected{std::clamp(element.value / scale.value, -448.0, 448.0),
                      slack / (scale.value - scale.slack)};
    });
  }
}

}  // namespace

std::vector<Sample<QkvPostprocessSpec>> Self::samples() {
  using enum DType;
  return {{{.query_heads = 32, .kv_heads = 8, .head_dim = 128}, {{"tokens", 130}}},
          {{.dtype = f32, .query_heads = 2, .kv_heads = 1, .head_dim = 8, .rotary_dim = 6, .pairing_dim = 8},
           {{"tokens", 2}}},
          {{.query_heads = 8,
            .kv_heads = 2,
            .head_dim = 256,
            .rotary_dim = 64,
            .theta = 1e7,
            .normalize_value = false,
            .weight = NormWeight::one_plus},
           {{"tokens", 33}}},
          {{.dtype = f16,
            .query_heads = 28,
            .kv_heads = 4,
            .head_dim = 64,
            .normalize_query = false,
            .normalize_key = false,
            .interleaved = true,
            .scale = 1.2},
           {{"tokens", 1}}},
          {{.dtype = f16,
            .query_heads = 5,
            .kv_heads = 5,
            .head_dim = 192,
            .value_head_dim = 128,
            .rotary_dim = 64,
            .pairing_dim = 192,
            .normalize_key = false},
           {{"tokens", 18}}},
          {{.query_heads = 3,
            .kv_heads = 1,
            .head_dim = 37,
            .value_head_dim = 300,
            .rotary_dim = 0,
            .weight = NormWeight::none},
           {{"tokens", 7}}},
          {{.dtype = f32,
            .query_heads = 4,
            .kv_heads = 2,
            .head_dim = 512,
            .rotary_dim = 128,
            .pairing_dim = 512},
           {{"tokens", 6}}},
          {{.dtype = f16,
            .query_heads = 6,
            .kv_heads = 3,
            .head_dim = 64,
            .value_head_dim = 20,
            .write_cache = true},
           {{"tokens", 21}}},
          {{.query_heads = 8,
            .kv_heads = 5,
            .head_dim = 72,
            .normalize_value = false,
            .write_cache = true,
            .cache_dtype = e4m3},
           {{"tokens", 90}}},
          {{.query_heads = 4,
            .kv_heads = 3,
            .head_dim = 96,
            .normalize_value = false,
            .write_cache = true,
            .cache_dtype = e4m3,
            .row_scales = true},
           {{"tokens", 50}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const std::int64_t tokens = sizes.at("tokens");
  const Dims packed{tokens, PackedRow{spec}.width};
  const auto elements = static_cast<double>(packed.elements());
  Problem problem{.work = {2 * elements * static_cast<double>(size_of(spec.dtype)), 7 * elements}};
  if (!with_options) problem.operands.push_back({"packed", spec.dtype, packed, activation});
  for (const Part& part : parts_of(spec)) {
    const Dims shape{tokens, part.heads, part.dim};
    if (is_cached(spec, part)) {
      problem.operands.push_back({part.name + "_cache",
                                  spec.cache_dtype.value_or(spec.dtype),
                                  {pages_for(tokens), part.heads, rows_per_page, part.dim}});
      const auto small = [](std::int64_t head, double noise) {
        return cache_scale(head, noise) / 32;
      };  // so that some saturate
      if (with_options && spec.cache_dtype && !spec.row_scales)
        problem.operands.push_back({part.name + "_scale", DType::f32, {part.heads}, small});
    } else {
      problem.operands.push_back({part.name, spec.dtype, shape});
    }
    if (with_options) problem.operands.push_back({part.name + "_in", spec.dtype, shape, activation});
    if (part.has_weight())
      problem.operands.push_back({part.name + "_weight", spec.dtype, {part.dim}, norm_weight});
  }
  if (spec.row_scales)
    problem.operands.push_back(
        {"row_scales", DType::bf16, {pages_for(tokens), spec.kv_heads, rows_per_page, 2}});
  if (spec.write_cache) {
    problem.operands.push_back(
        {"slots", DType::i64, {tokens}, [tokens](std::int64_t token, double /*noise*/) {
           return slot_of(token, tokens);
         }});
  }
  problem.aligned_only = spec.cache_dtype == DType::e4m3;
  add_positions(problem, tokens, with_options);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  Outputs outputs;
  for (const Part& part : parts_of(spec)) {
    outputs[part.name] = reference_part(spec, part, inputs);
    if (is_cached(spec, part)) store_in_cache(spec, part, inputs, outputs);
  }
  return outputs;
}

}  // namespace kjit::ops
