// Which tensors of a checkpoint a model takes, and how they are joined.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <kjit/core/tensor.hpp>

#include "models/config.hpp"

namespace kjit::models {

/// The recipe for one weight: stored tensors, one after the other, and then zeros to fill the shape.
struct Source {
  struct Part {
    std::string name;
    Dims shape;
  };

  std::vector<Part> parts;  // none if the model has no such weight
  Dims shape;
  DType dtype = DType::bf16;  // on the GPU
  bool transposed = false;    // the first and the last axis of its one part are swapped
};

template <class Tensor>
struct Projection {
  Tensor weight;
  Tensor bias;
};

template <class Tensor>
struct LayerWeights {
  Tensor mixer_norm;
  Projection<Tensor> mixer_in;
  Projection<Tensor> mixer_out;
  Tensor mlp_norm;
  Projection<Tensor> mlp_in;  // the gate's rows, and then the up rows
  Projection<Tensor> mlp_out;

  Tensor query_norm;
  Tensor key_norm;

  Tensor taps;
  Tensor a_log;
  Tensor dt_bias;
  Tensor output_norm;
};

template <class Tensor>
struct Weights {
  Tensor embedding;
  std::vector<LayerWeights<Tensor>> layers;
  Tensor norm;
  Tensor head;  // unless it is the embedding
};

/// `prefix` is where the checkpoint keeps the language model, such as "model.".
Weights<Source> sources_of(const ModelConfig& config, const std::string& prefix);

/// Makes each weight that there is with `load(Source)`, in a fixed order.
template <class Load>
auto load_weights(const Weights<Source>& sources, const Load& load) {
  using Tensor = decltype(load(sources.norm));
  const auto one = [&](const Source& source) { return source.parts.empty() ? Tensor{} : load(source); };
  const auto two = [&](const Projection<Source>& p) {
    return Projection<Tensor>{one(p.weight), one(p.bias)};
  };
  Weights<Tensor> weights{one(sources.embedding), {}, one(sources.norm), one(sources.head)};
  for (const LayerWeights<Source>& s : sources.layers) {
    weights.layers.push_back({one(s.mixer_norm), two(s.mixer_in), two(s.mixer_out), one(s.mlp_norm),
                              two(s.mlp_in), two(s.mlp_out), one(s.query_norm), one(s.key_norm), one(s.taps),
                              one(s.a_log), one(s.dt_bias), one(s.output_norm)});
  }
  return weights;
}

void for_each_part(const Weights<Source>& sources, const std::function<void(const Source::Part&)>& visit);

/// `linear` takes outputs in multiples of 8, so other counts get rows of zeros.
constexpr int padded_rows(int rows) { return (rows + 7) / 8 * 8; }

}  // namespace kjit::models
