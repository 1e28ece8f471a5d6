// The ops that a model is composed of, specialised from its config.
#pragma once

#include <kjit/kjit.hpp>

#include "models/config.hpp"

namespace kjit::models {

/// Those of a kind of layer that the model lacks stay empty.
struct ModelOps {
  /// Compiles on all cores.
  ModelOps(const Compiler& compiler, const ModelConfig& config);

  std::optional<Embedding> embed;
  std::optional<RmsNorm> norm;
  std::optional<Linear> mlp_in;
  std::optional<Linear> mlp_out;
  std::optional<Linear> head;
  std::optional<Sampler> sample;

  std::optional<Linear> attention_in;
  std::optional<QkvPostprocess> rotate_and_cache;
  std::optional<PrefillAttention> attend_many;
  std::optional<DecodeAttention> attend_one;
  std::optional<GatedNorm> attention_gate;
  std::optional<Linear> attention_out;

  std::optional<Linear> delta_in;
  std::optional<CausalConv> convolve;
  std::optional<DeltaRule> recur;
  std::optional<GatedNorm> delta_gate;
  std::optional<Linear> delta_out;
};

/// The same ops, as JSON.
std::vector<std::string> op_specs(const ModelConfig& config);

}  // namespace kjit::models
