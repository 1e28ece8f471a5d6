// Some of a model's steps on the GPU, with no other weights. Their hidden state is the caller's.
#pragma once

#include "models/engines/op_chain.hpp"
#include "models/ledger.hpp"
#include "quant/samples.hpp"

namespace kjit::quant {

class Block {
 public:
  /// From a norm to where the hidden state has been added to. With no steps it has the model's last norm
  /// alone.
  Block(const Compiler& compiler, const Stream& stream, const models::Checkpoint& checkpoint,
        const Samples& samples, std::span<const models::Step> steps,
        const std::vector<models::Weight>& more_weights = {});

  /// Calls `use` when the chain is ready for the batch.
  void begin(const Samples::Batch& batch, const TensorView& hidden, const std::function<void()>& use);

  /// Gives the first call's x, which lasts until the next use.
  TensorView normalized(const Samples::Batch& batch, const TensorView& hidden);

  void advance(const Samples::Batch& batch, const TensorView& hidden);

  const models::ModelConfig config;
  const models::CacheLayout layout;
  models::ComposedPlan plan;
  models::DeviceWeights weights;
  models::Arena arena;
  const models::DeviceMemory memory{arena, config, layout};
  models::BatchInputs inputs{arena, layout};
  models::OpChain chain{arena, {config, plan, weights, memory, layout}, layout.chunk};

 private:
  models::Ledger ledger_{config, layout};
};

}  // namespace kjit::quant
