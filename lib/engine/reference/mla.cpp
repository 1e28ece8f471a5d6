#include <algorithm>

#include "engine/reference/steps.hpp"

namespace kjit::models {
namespace {

Rows columns_of(const Rows& x, int first, int count) {
  Rows some;
  for (const Vector& row : x) some.emplace_back(&row[first], &row[first] + count);
  return some;
}

/// Into one head of the usual attention.
void place(const Mla& step, const float* plain, const float* rotated, float* head) {
  for (int i = 0; i < step.rotary_dim; ++i)
    head[step.interleaved ? i % 2 * step.rotary_dim / 2 + i / 2 : i] = rotated[i];
  std::copy_n(plain, step.plain_dim, head + step.rotary_dim);
}

}  // namespace

Attention ReferenceSteps::as_usual(const Mla& step) {
  return {.query_heads = step.query_heads,
          .kv_heads = step.query_heads,
          .head_dim = std::max(step.query_dim(), step.value_dim),
          .scale = step.scale,
          .rotation = step.rotation,
          .sight = step.sight,
          .first_key = step.first_key};
}

Rows ReferenceSteps::expand(const Mla& step, const Rows& x) const {
  const Attention usual = as_usual(step);
  Rows queries = columns_of(x, 0, step.first_latent());
  if (step.query) queries = project(*step.query, normalized(step.query_norm, queries));
  const Rows expanded = multiply(
      step.expansion, normalized(step.latent_norm, columns_of(x, step.first_latent(), step.latent_dim())));

  Rows y(x.size(), Vector(usual.inputs()));
  for (std::size_t token = 0; token < x.size(); ++token) {
    const float* rotated_key = &x[token][step.first_latent() + step.latent_dim()];
    for (std::size_t head = 0; head < static_cast<std::size_t>(step.query_heads); ++head) {
      const float* query = &queries[token][head * step.query_dim()];
      const float* key = &expanded[token][head * (step.plain_dim + step.value_dim)];
      float* own = &y[token][head * usual.head_dim];
      place(step, query, query + step.plain_dim, own);
      place(step, key, rotated_key, own + usual.query_rows());
      std::copy_n(key + step.plain_dim, step.value_dim, own + usual.query_rows() + usual.key_rows());
    }
  }
  return y;
}

Vector ReferenceSteps::without_zeros(const Mla& step, const Vector& outputs) {
  Vector values;
  for (std::size_t first = 0; first < outputs.size(); first += outputs.size() / step.query_heads)
    std::copy_n(&outputs[first], step.value_dim, std::back_inserter(values));
  return values;
}

}  // namespace kjit::models
