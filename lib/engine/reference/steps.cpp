#include "engine/reference/steps.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/math.hpp"
#include "core/parallel.hpp"
#include "kernels_src/common/row_scale.h"

namespace kjit::models {
namespace {

/// As compressed-tensors does.
void round_inputs(const InputRounding& how, std::span<float> x) {
  const float lowest = std::min(std::ranges::min(x), 0.0F);
  const float highest = std::max(std::ranges::max(x), 0.0F);
  const float steps = how.dtype == DType::e4m3 ? 896 : 255;
  const float scale =
      how.scale.value_or((how.asymmetric ? highest - lowest : 2 * std::max(highest, -lowest)) / steps);
  if (scale == 0) return;
  const float zero = how.asymmetric && !how.scale ? std::nearbyint(-128 - lowest / scale) : how.zero;
  for (float& value : x) {
    const float exact = value / scale + zero;
    const float nearest =
        how.dtype == DType::e4m3 ? float{e4m3{exact}} : std::clamp(std::nearbyint(exact), -128.0F, 127.0F);
    value = (nearest - zero) * scale;
  }
}

void round_inputs(const InputRounding& how, Rows& x) {
  for (Vector& row : x) {
    const std::size_t size = how.group_size == 0 ? row.size() : how.group_size;
    for (std::size_t first = 0; first < row.size(); first += size)
      round_inputs(how, std::span{row}.subspan(first, std::min(size, row.size() - first)));
  }
}

}  // namespace

Vector ReferenceSteps::look_up(const Lookup& step, int token) const {
  const std::int64_t width = step.table->shape[1];
  if (token < 0 || token >= step.table->rows()) return Vector(width);
  const float* row = &weights_.at(step.table)[token * width];
  Vector x(row, row + width);
  for (float& element : x) element *= static_cast<float>(step.scale);
  return x;
}

void ReferenceSteps::normalize(const Norm& step, float* x) const {
  const Vector& weight = weights_.at(step.weight);
  const float scale = inverse_rms(x, weight.size(), step.epsilon);
  for (std::size_t i = 0; i < weight.size(); ++i)
    x[i] *= scale * (step.kind == NormWeight::one_plus ? 1 + weight[i] : weight[i]);
}

Rows ReferenceSteps::normalized(const Norm& step, Rows x) const {
  for (std::size_t i = 0; step.weight && i < x.size(); ++i) normalize(step, x[i].data());
  return x;
}

void ReferenceSteps::rescale(const Norm& step, Rows& hidden) const {
  for (Vector& row : hidden) {
    for (float& element : row) element *= weights_.at(step.rescale)[0];
  }
}

Rows ReferenceSteps::multiply(const Weight& weight, Rows x, int in_stack) const {
  if (weight->packing && weight->packing->inputs && weight->packing->inputs->on_cpu)
    round_inputs(*weight->packing->inputs, x);
  const std::size_t outputs = weight->rows() / weight->stack;
  const std::size_t inputs = weight->shape[1];
  const std::size_t batch = x.size() * inputs * outputs < products_for_thread ? outputs : 32;
  const float* matrix = &weights_.at(weight)[in_stack * outputs * inputs];
  Rows y(x.size(), Vector(outputs));
  parallel_for(ceil_div(outputs, batch), [&](std::size_t part) {
    for (std::size_t token = 0; token < x.size(); ++token) {
      for (std::size_t i = part * batch; i < std::min((part + 1) * batch, outputs); ++i)
        y[token][i] = dot(x[token].data(), &matrix[i * inputs], inputs);
    }
  });
  return y;
}

void ReferenceSteps::finish(Vector& x, const Weight& bias, const Gate& gate, const ValueChange& change,
                            int in_stack) const {
  if (bias)
    std::transform(x.begin(), x.end(), &weights_.at(bias)[in_stack * x.size()], x.begin(), std::plus{});
  if (change) std::ranges::transform(x, x.begin(), change.reference);
  if (!gate) return;
  const std::size_t half = x.size() / 2;
  for (std::size_t i = 0; i < half; ++i) x[i] = gate.reference(x[i], x[half + i]);
  x.resize(half);
}

Rows ReferenceSteps::project(const Projection& step, const Rows& x) const {
  Rows y(x.size());
  for (const Weight& slab : step.slabs) {
    const Rows more = multiply(slab, x);
    for (std::size_t i = 0; i < y.size(); ++i) y[i].insert(y[i].end(), more[i].begin(), more[i].end());
  }
  for (Vector& row : y) finish(row, step.bias, step.gate, step.change);
  return y;
}

Rows ReferenceSteps::logits(const Head& step, const Rows& hidden) const {
  Rows y = multiply(step.weight, normalized(step.norm, hidden));
  if (!step.cap) return y;
  for (Vector& row : y) std::ranges::transform(row, row.begin(), step.cap);
  return y;
}

void ReferenceSteps::prepare_heads(const Attention& step, Vector& x, int position, Reach reach) const {
  const std::vector<double>& frequencies = step.rotation.frequencies_at(reach);
  const std::size_t pairs = frequencies.size();
  const auto prepare = [&](float* head, const Weight& weight) {
    if (weight && !step.joint_norms) normalize({weight, step.query_norm.kind, step.query_norm.epsilon}, head);
    for (std::size_t i = 0; i < pairs; ++i) {
      const auto cos = static_cast<float>(std::cos(position * frequencies[i]) * step.rotation.scale);
      const auto sin = static_cast<float>(std::sin(position * frequencies[i]) * step.rotation.scale);
      const float first = std::exchange(head[i], head[i] * cos - head[i + pairs] * sin);
      head[i + pairs] = head[i + pairs] * cos + first * sin;
    }
  };
  for (int i = 0; i < step.query_rows(); i += step.query_rows() / step.query_heads)
    prepare(&x[i], step.query_norm.weight);
  if (step.values_from_keys && !step.lender) {
    const Vector keys{x.begin() + step.query_rows(), x.end()};
    x.insert(x.end(), keys.begin(), keys.end());
  }
  for (int i = 0; !step.lender && i < step.key_rows(); i += step.head_dim) {
    prepare(&x[step.query_rows() + i], step.key_norm);
    float* value = &x[step.query_rows() + step.key_rows() + i];
    const float scale =
        step.normalizes_values ? inverse_rms(value, step.head_dim, step.query_norm.epsilon) : 1;
    std::for_each_n(value, step.head_dim, [scale](float& element) { element *= scale; });
  }
  const int periods = position / step.rotation.growth_period;
  const auto gain = static_cast<float>(1 + step.rotation.query_growth * std::log1p(periods));
  std::for_each_n(x.begin(), step.query_rows(), [gain](float& element) { element *= gain; });
}

Vector ReferenceSteps::joint_means(const Attention& step, const Vector& x) {
  const float* keys = &x[step.query_rows()];
  return {dot(x.data(), x.data(), step.query_rows()) / static_cast<float>(step.query_rows()),
          dot(keys, keys, step.key_rows()) / static_cast<float>(step.key_rows())};
}

void ReferenceSteps::normalize_jointly(const Attention& step, Vector& x, const Vector& means) const {
  float* next = x.data();
  for (const int which : {0, 1}) {
    const float scale = 1 / std::sqrt(means[which] + static_cast<float>(step.query_norm.epsilon));
    for (const float weight : weights_.at(which == 0 ? step.query_norm.weight : step.key_norm))
      *next++ *= scale * weight;
  }
}

void ReferenceSteps::round_to_fp8(const Attention& step, Vector& keys_and_values) {
  const CacheFormat& format = step.cache_format;
  for (int i = 0; i < 2 * step.kv_heads; ++i) {
    const auto head = std::span{keys_and_values}.subspan(std::size_t{1} * i * step.head_dim, step.head_dim);
    const auto magnitude = [](float value) { return std::abs(value); };
    const float scale = format.key_scales.empty()
                            ? device::row_scale_for(magnitude(std::ranges::max(head, {}, magnitude)))
                        : i < step.kv_heads ? format.key_scales[i]
                                            : format.value_scales[i - step.kv_heads];
    for (float& value : head) value = static_cast<float>(e4m3{value / scale}) * scale;
  }
}

Vector ReferenceSteps::attend(const Attention& step, const Vector& x,
                              const std::vector<const float*>& seen) const {
  const std::size_t dim = step.head_dim;
  Vector outputs(step.outputs());
  Vector scores(seen.size());
  for (int head = 0; head < step.query_heads; ++head) {
    const float* query = &x[head * dim * (step.gated ? 2 : 1)];
    float* output = &outputs[head * dim];
    const std::size_t key = head / (step.query_heads / step.kv_heads) * dim;
    std::ranges::transform(seen, scores.begin(), [&](const float* row) {
      return step.score(dot(query, row + key, dim) * static_cast<float>(step.scale));
    });
    const float sink = step.sinks ? weights_.at(step.sinks)[head] : -HUGE_VALF;
    const float highest = std::max(std::ranges::max(scores), sink);
    float total = std::exp(sink - highest);
    for (float& score : scores) total += score = std::exp(score - highest);
    for (std::size_t past = 0; past < seen.size(); ++past) {
      const float* value = seen[past] + step.key_rows() + key;
      for (std::size_t i = 0; i < dim; ++i) output[i] += scores[past] * value[i];
    }
    for (std::size_t i = 0; i < dim; ++i) output[i] *= (step.gated ? sigmoid(query[dim + i]) : 1) / total;
  }
  return outputs;
}

Vector ReferenceSteps::gate_by_token(const TokenGate& step, Vector x, int token) const {
  const Vector projected =
      normalized(step.norm, project(step.projection, {look_up(step.embedding, token)}))[0];
  const Vector own = look_up(step.own, token);
  for (std::size_t i = 0; i < x.size(); ++i)
    x[i] = step.gate.reference(x[i], (projected[i] + own[i]) / std::numbers::sqrt2_v<float>);
  return x;
}

}  // namespace kjit::models
