// Some of a model's steps on the GPU, with no other weights. Their hidden state is the caller's.
#pragma once

#include "engine/composed/op_chain.hpp"
#include "kv_cache/block_manager.hpp"
#include "quant/samples.hpp"

namespace kjit::quant {

class Block {
 public:
  /// From a norm to where the hidden state has been added to. With no steps it has the model's last norm
  /// alone. If it attends to an earlier layer's keys, `lender` has that one's steps up to its attention.
  Block(const Compiler& compiler, const Stream& stream, const models::Checkpoint& checkpoint,
        const Samples& samples, std::span<const models::Step> steps,
        const std::vector<models::Weight>& more_weights = {}, std::span<const models::Step> lender = {});

  /// Calls `use` when the chain is ready for the batch.
  void begin(const Samples::Batch& batch, const TensorView& hidden, const std::function<void()>& use);

  /// Gives the input of a step that reads a norm of the hidden state, or of the head. It lasts until the next
  /// use.
  TensorView normalized(const Samples::Batch& batch, const TensorView& hidden, const models::Step* reader);

  void advance(const Samples::Batch& batch, const TensorView& hidden);

  const models::Layer& steps() const { return config.layers.back(); }

  const models::ModelConfig config;
  const models::CacheLayout layout;
  models::ComposedPlan plan;
  models::DeviceWeights weights;
  models::Arena arena;
  const models::DeviceStorage storage{arena, config, layout};
  models::BatchInputs inputs{arena, layout};
  models::OpChain chain{arena, {config, plan, weights, storage, layout}, layout.chunk};
  TensorView lender_hidden;  // of all tokens, as it came to the lender

 private:
  /// Null unless a lender's come before it.
  const models::Step* first_own() const { return config.layers.size() > 1 ? steps().data() : nullptr; }

  models::BlockManager blocks_{config, layout};
};

}  // namespace kjit::quant
