#include <algorithm>

#include "engine/reference/steps.hpp"

namespace kjit::models {
namespace {

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
float silu(float x) { return x * sigmoid(x); }

void set_length(float* x, int size, float length) {
  const float factor = length / std::sqrt(dot(x, x, size) + 1e-6F);
  std::for_each(x, x + size, [&](float& element) { element *= factor; });
}

}  // namespace

Vector ReferenceSteps::convolve(const Recurrence& step, const float* x, Memory& memory) const {
  const std::size_t channels = step.taps->shape[1];
  const Vector& taps = weights_.at(step.taps);
  memory.recent.resize(step.conv_width - 1, Vector(channels));
  memory.recent.emplace_back(x, x + channels);
  Vector y = step.conv_bias ? weights_.at(step.conv_bias) : Vector(channels);
  for (std::size_t tap = 0; tap < memory.recent.size(); ++tap) {
    for (std::size_t c = 0; c < channels; ++c) y[c] += taps[tap * channels + c] * memory.recent[tap][c];
  }
  memory.recent.erase(memory.recent.begin());
  std::ranges::transform(y, y.begin(), silu);
  return y;
}

Vector ReferenceSteps::recur(const DeltaNet& step, const Vector& x, Memory& memory) const {
  Vector y = convolve(step, x.data(), memory);
  for (int start = 0; start < step.key_rows(); start += step.key_dim) {
    set_length(&y[start], step.key_dim, 1 / std::sqrt(static_cast<float>(step.key_dim)));
    set_length(&y[step.key_rows() + start], step.key_dim, 1);
  }
  Vector outputs(step.outputs());
  memory.state.resize(outputs.size() * step.key_dim);
  for (int head = 0; head < step.value_heads; ++head) {
    const float* query = &y[head / (step.value_heads / step.key_heads) * step.key_dim];
    const float* key = query + step.key_rows();
    const float time = softplus(x[step.first_a() + head] + weights_.at(step.dt_bias)[head]);
    const float decay = std::exp(-std::exp(weights_.at(step.a_log)[head]) * time);
    const float beta = sigmoid(x[step.first_a() + step.value_heads + head]);
    const int first = head * step.value_dim;
    for (int c = first; c < first + step.value_dim; ++c) {
      float* column = &memory.state[static_cast<std::size_t>(c) * step.key_dim];
      const float error = beta * (y[2 * step.key_rows() + c] - decay * dot(column, key, step.key_dim));
      for (int r = 0; r < step.key_dim; ++r) column[r] = decay * column[r] + key[r] * error;
      outputs[c] = dot(column, query, step.key_dim);
    }
    normalize(step.output_norm, &outputs[first]);
  }
  for (std::size_t c = 0; c < outputs.size(); ++c) outputs[c] *= silu(x[step.channels() + c]);
  return outputs;
}

Vector ReferenceSteps::recur(const Mamba& step, const Vector& x, Memory& memory) const {
  const Vector y = convolve(step, &x[step.first_channel()], memory);
  Vector outputs(step.outputs());
  memory.state.resize(outputs.size() * step.state_dim);
  for (int i = 0; i < step.outputs(); ++i) {
    const int head = i / step.head_dim;
    const float* b = &y[step.outputs() + head / (step.heads / step.groups) * step.state_dim];
    const float time = softplus(x[step.first_dt() + head] + weights_.at(step.dt_bias)[head]);
    const float decay = std::exp(-std::exp(weights_.at(step.a_log)[head]) * time);
    float* row = &memory.state[static_cast<std::size_t>(i) * step.state_dim];
    for (int n = 0; n < step.state_dim; ++n) row[n] = decay * row[n] + time * y[i] * b[n];
    outputs[i] =
        (dot(row, b + step.group_rows(), step.state_dim) + weights_.at(step.skip)[head] * y[i]) * silu(x[i]);
  }
  const int width = step.outputs() / step.groups;
  for (int first = 0; first < step.outputs(); first += width) {
    const float scale = inverse_rms(&outputs[first], width, step.output_norm.epsilon);
    for (int i = first; i < first + width; ++i) outputs[i] *= scale * weights_.at(step.output_norm.weight)[i];
  }
  return outputs;
}

}  // namespace kjit::models
