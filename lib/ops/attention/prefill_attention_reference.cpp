#include <algorithm>
#include <cmath>

#include "core/parallel.hpp"
#include "ops/attention/prefill_attention.hpp"
#include "ops/matrix/dot.hpp"

namespace kjit::ops {

using Self = Definition<PrefillAttentionSpec>;

std::vector<Sample<PrefillAttentionSpec>> Self::samples() {
  return {{{.query_heads = 8, .kv_heads = 2, .head_dim = 256}, {{"tokens", 130}, {"cached", 0}}},
          {{DType::f16, 6, 3, 72}, {{"tokens", 33}, {"cached", 200}}},
          {{DType::bf16, 48, 8, 128}, {{"tokens", 131}, {"cached", 140}}},
          {{DType::bf16, 3, 3, 8, 0.5}, {{"tokens", 1}, {"cached", 64}}}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool /*with_options*/) {
  const std::int64_t tokens = sizes.at("tokens");
  const Dims heads{tokens, spec.query_heads, spec.head_dim};
  const Dims cache{spec.kv_heads, sizes.at("cached") + tokens, spec.head_dim};
  Problem problem{.operands = {{"query", spec.dtype, heads, activation},
                               {"key_cache", spec.dtype, cache, normal},
                               {"value_cache", spec.dtype, cache, activation},
                               {"output", spec.dtype, heads}},
                  .aligned_only = true};
  const double mean_keys = static_cast<double>(cache[1]) - static_cast<double>(tokens - 1) / 2;
  problem.work = {bytes_of(problem.operands), 4 * mean_keys * static_cast<double>(heads.elements())};
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const auto dim = static_cast<std::size_t>(spec.head_dim);
  const std::vector<double>& queries = inputs.at("query");
  const std::vector<double>& keys = inputs.at("key_cache");
  const std::vector<double>& values = inputs.at("value_cache");
  const std::size_t tokens = queries.size() / dim / spec.query_heads;
  const std::size_t length = keys.size() / dim / spec.kv_heads;
  std::vector<Expected> output(queries.size());
  parallel_for(tokens * spec.query_heads, [&](std::size_t row) {
    const std::size_t first = row % spec.query_heads / (spec.query_heads / spec.kv_heads) * length * dim;
    std::vector<double> scores(length - tokens + row / spec.query_heads + 1);
    double largest_terms = 0;
    for (std::size_t key = 0; key < scores.size(); ++key) {
      double terms = 0;
      for (std::size_t i = 0; i < dim; ++i) {
        const double term = *spec.scale * queries[row * dim + i] * keys[first + key * dim + i];
        scores[key] += term;
        terms += std::abs(term);
      }
      largest_terms = std::max(largest_terms, terms);
    }
    const double highest = std::ranges::max(scores);
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - highest);
    const double drift =
        (16 * largest_terms + tensor_core_roundings(static_cast<int>(length))) * f32_roundoff;
    for (std::size_t key = 0; key < scores.size(); ++key) {
      const double slack = scores[key] * (half_ulp(spec.dtype, 1) + drift) + half_ulp(spec.dtype, 0);
      for (std::size_t i = 0; i < dim; ++i) {
        const double value = values[first + key * dim + i] / total;
        output[row * dim + i].value += scores[key] * value;
        output[row * dim + i].slack += slack * std::abs(value);
      }
    }
  });
  return {{"output", std::move(output)}};
}

}  // namespace kjit::ops
