// The model as its equations read, in f32 on the CPU. It shares no arithmetic with the kernels.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/math.hpp"
#include "core/parallel.hpp"
#include "models/engine.hpp"

namespace kjit::models {
namespace {

using Vector = std::vector<float>;
using Rows = std::vector<Vector>;  // one for each token
using Layer = LayerWeights<Vector>;

float dot(const float* a, const float* b, std::size_t size) {
  std::array<float, 16> sums{};  // independent, so that the compiler may keep them in vectors
  std::size_t i = 0;
  for (; i + sums.size() <= size; i += sums.size()) {
#pragma GCC unroll 16
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::inner_product(a + i, a + size, b + i, std::reduce(sums.begin(), sums.end()));
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float silu(float x) { return x * sigmoid(x); }

Rows project(const Rows& x, const Vector& weight, const Vector& bias = {}) {
  constexpr std::size_t batch = 32;
  const std::size_t inputs = x[0].size();
  const std::size_t outputs = weight.size() / inputs;
  Rows y(x.size(), Vector(outputs));
  parallel_for(ceil_div(outputs, batch), [&](std::size_t part) {
    for (std::size_t token = 0; token < x.size(); ++token) {
      for (std::size_t i = part * batch; i < std::min((part + 1) * batch, outputs); ++i)
        y[token][i] = dot(x[token].data(), &weight[i * inputs], inputs) + (bias.empty() ? 0 : bias[i]);
    }
  });
  return y;
}

void add_projected(Rows& x, const Rows& inputs, const Projection<Vector>& projection) {
  const Rows y = project(inputs, projection.weight, projection.bias);
  for (std::size_t token = 0; token < x.size(); ++token)
    std::transform(x[token].begin(), x[token].end(), y[token].begin(), x[token].begin(), std::plus{});
}

void set_length(float* x, int size, float length) {
  const float factor = length / std::sqrt(dot(x, x, size) + 1e-6F);
  std::for_each(x, x + size, [&](float& element) { element *= factor; });
}

class ReferenceEngine final : public Engine {
 public:
  explicit ReferenceEngine(const Checkpoint& checkpoint)
      : config_{checkpoint.config()}, weights_{load_weights(checkpoint.sources(), [&](const Source& source) {
          Vector values(source.shape.elements());
          checkpoint.read(source, DType::f32, 0, std::as_writable_bytes(std::span{values}));
          return values;
        })} {}

  void reset() override { memories_.assign(memories_.size(), {}); }

  /// Every chunk gets its logits, since an interrupt may make it the last.
  void prefill(std::span<const int> tokens, int position, bool /*last*/) override {
    std::vector<Recurrence> before;
    before.reserve(memories_.size());
    for (const Memory& memory : memories_) before.push_back(memory.recurrence);
    try {
      forward(tokens);
    } catch (...) {
      for (std::size_t i = 0; i < memories_.size(); ++i) memories_[i].go_back(position, std::move(before[i]));
      throw;
    }
  }

  void step(int token, int position) override { prefill({&token, 1}, position, true); }

  void draw_and_step(const Run& run, int position) override {
    const int token = run.draw.choose(logits_, position, 0);
    if (token == ops::no_token) fail<Error>("{}", no_token_message);
    step(token, position);
    run.hear(token);
  }

  std::vector<float> logits() const override { return logits_; }

 private:
  struct Recurrence {
    Rows recent;   // inputs of the convolution
    Vector state;  // [value heads, value_dim, key_dim]
  };

  /// What a layer keeps of the tokens so far.
  struct Memory {
    void go_back(std::size_t position, Recurrence earlier) {
      keys.resize(std::min(keys.size(), position));
      values.resize(keys.size());
      recurrence = std::move(earlier);
    }

    Rows keys;
    Rows values;
    Recurrence recurrence;
  };

  void forward(std::span<const int> tokens) {
    Rows x;
    for (const std::int64_t token : tokens) {
      const float* row = &weights_.embedding[token * config_.hidden];
      x.emplace_back(row, row + config_.hidden);
    }
    for (std::size_t i = 0; i < config_.layers.size(); ++i) {
      const Layer& layer = weights_.layers[i];
      Rows mixed = project(normalized(x, layer.mixer_norm), layer.mixer_in.weight, layer.mixer_in.bias);
      for (Vector& row : mixed) {
        check_interrupt();
        row = config_.layers[i] == Mixer::attention ? attend(row, layer, memories_[i])
                                                    : recur(row, layer, memories_[i].recurrence);
      }
      add_projected(x, mixed, layer.mixer_out);

      Rows inner = project(normalized(x, layer.mlp_norm), layer.mlp_in.weight, layer.mlp_in.bias);
      for (Vector& row : inner) {
        for (int j = 0; j < config_.intermediate; ++j) row[j] = silu(row[j]) * row[config_.intermediate + j];
        row.resize(config_.intermediate);
      }
      add_projected(x, inner, layer.mlp_out);
    }
    logits_ =
        project(normalized({x.back()}, weights_.norm), config_.tied ? weights_.embedding : weights_.head)[0];
    logits_.resize(config_.vocabulary);
  }

  void normalize(float* x, const Vector& weight, NormWeight kind) const {
    const float mean = dot(x, x, weight.size()) / static_cast<float>(weight.size());
    const float scale = 1 / std::sqrt(mean + static_cast<float>(config_.epsilon));
    for (std::size_t i = 0; i < weight.size(); ++i)
      x[i] *= scale * (kind == NormWeight::one_plus ? 1 + weight[i] : weight[i]);
  }

  Rows normalized(Rows x, const Vector& weight) const {
    for (Vector& row : x) normalize(row.data(), weight, config_.norm);
    return x;
  }

  void normalize_and_rotate(float* head, const Vector& weight, std::size_t position) const {
    const AttentionShape& shape = config_.attention;
    if (shape.head_norms) normalize(head, weight, config_.norm);
    const std::size_t pairs = shape.frequencies.size();
    for (std::size_t i = 0; i < pairs; ++i) {
      const double angle = static_cast<double>(position) * shape.frequencies[i];
      const auto cos = static_cast<float>(std::cos(angle) * shape.rotary_scale);
      const auto sin = static_cast<float>(std::sin(angle) * shape.rotary_scale);
      const float first = std::exchange(head[i], head[i] * cos - head[i + pairs] * sin);
      head[i + pairs] = head[i + pairs] * cos + first * sin;
    }
  }

  Vector attend(Vector& inputs, const Layer& layer, Memory& memory) const {
    const AttentionShape& shape = config_.attention;
    const std::size_t dim = shape.head_dim;
    const std::size_t position = memory.keys.size();
    float* key = &inputs[shape.query_rows()];
    float* value = key + shape.key_rows();
    for (float* head = key; head < value; head += dim) normalize_and_rotate(head, layer.key_norm, position);
    memory.keys.emplace_back(key, value);
    memory.values.emplace_back(value, value + shape.key_rows());

    Vector outputs(shape.outputs());
    for (int head = 0; head < shape.query_heads; ++head) {
      float* query = &inputs[head * dim * (shape.gated ? 2 : 1)];
      float* output = &outputs[head * dim];
      const std::size_t kv_start = head / (shape.query_heads / shape.kv_heads) * dim;
      normalize_and_rotate(query, layer.query_norm, position);
      Vector scores;
      for (const Vector& row : memory.keys)
        scores.push_back(dot(query, &row[kv_start], dim) / std::sqrt(static_cast<float>(dim)));
      const float highest = std::ranges::max(scores);
      float total = 0;
      for (float& score : scores) total += score = std::exp(score - highest);
      for (std::size_t past = 0; past <= position; ++past) {
        for (std::size_t i = 0; i < dim; ++i) output[i] += scores[past] * memory.values[past][kv_start + i];
      }
      for (std::size_t i = 0; i < dim; ++i) output[i] *= (shape.gated ? sigmoid(query[dim + i]) : 1) / total;
    }
    return outputs;
  }

  Vector convolve(const Vector& inputs, const Layer& layer, Recurrence& memory) const {
    const std::size_t channels = config_.delta.channels();
    memory.recent.resize(config_.delta.conv_width - 1, Vector(channels));
    memory.recent.push_back(inputs);
    Vector y(channels);
    for (std::size_t tap = 0; tap < memory.recent.size(); ++tap) {
      for (std::size_t c = 0; c < channels; ++c)
        y[c] += layer.taps[tap * channels + c] * memory.recent[tap][c];
    }
    memory.recent.erase(memory.recent.begin());
    std::ranges::transform(y, y.begin(), silu);
    return y;
  }

  Vector recur(const Vector& inputs, const Layer& layer, Recurrence& memory) const {
    const DeltaShape& shape = config_.delta;
    Vector y = convolve(inputs, layer, memory);
    for (int start = 0; start < shape.key_rows(); start += shape.key_dim) {
      set_length(&y[start], shape.key_dim, 1 / std::sqrt(static_cast<float>(shape.key_dim)));
      set_length(&y[shape.key_rows() + start], shape.key_dim, 1);
    }
    Vector outputs(shape.outputs());
    memory.state.resize(outputs.size() * shape.key_dim);
    for (int head = 0; head < shape.value_heads; ++head) {
      const float* query = &y[head / (shape.value_heads / shape.key_heads) * shape.key_dim];
      const float* key = query + shape.key_rows();
      const float a = inputs[shape.first_a() + head] + layer.dt_bias[head];
      const float decay = std::exp(-std::exp(layer.a_log[head]) * (a > 20 ? a : std::log1p(std::exp(a))));
      const float beta = sigmoid(inputs[shape.first_a() + shape.value_heads + head]);
      const int first = head * shape.value_dim;
      for (int c = first; c < first + shape.value_dim; ++c) {
        float* column = &memory.state[static_cast<std::size_t>(c) * shape.key_dim];
        const float error = beta * (y[2 * shape.key_rows() + c] - decay * dot(column, key, shape.key_dim));
        for (int r = 0; r < shape.key_dim; ++r) column[r] = decay * column[r] + key[r] * error;
        outputs[c] = dot(column, query, shape.key_dim);
      }
      normalize(&outputs[first], layer.output_norm, NormWeight::plain);
    }
    for (std::size_t c = 0; c < outputs.size(); ++c) outputs[c] *= silu(inputs[shape.channels() + c]);
    return outputs;
  }

  ModelConfig config_;
  Weights<Vector> weights_;
  std::vector<Memory> memories_{config_.layers.size()};
  Vector logits_;
};

}  // namespace

std::unique_ptr<Engine> reference_engine(const Checkpoint& checkpoint) {
  return std::make_unique<ReferenceEngine>(checkpoint);
}

}  // namespace kjit::models
