#pragma once

#include "models/engines/engine.hpp"
#include "models/engines/op_chain.hpp"

namespace kjit::models {

/// Runs a model as separate ops. A small batch of single tokens is a graph, recorded when its shape first
/// comes.
class ComposedEngine final : public Engine {
 public:
  ComposedEngine(const ModelConfig& its_config, const DeviceWeights& its_weights,
                 const CacheLayout& its_layout);

  ConstTensorView begin_batch(int logit_rows) override;
  void run(const Pass& pass) override;
  void copy_slot(int from, int to) override { memory.copy_slot(from, to); }

  const Stream& stream() const { return arena.stream; }

  /// Where a pass finds the tokens that were drawn on the device.
  TensorView drawn() const { return drawn_; }

  /// Room for a row of each sequence.
  TensorView step_logits() const { return step_logits_; }

  /// Of the latest `begin_batch`, with their padding.
  TensorView batch_logits() const { return rows_.logits; }

  // For what works beside it.
  const ModelConfig& config;
  const DeviceWeights& weights;
  const CacheLayout& layout;
  ComposedPlan plan{config, weights.compiler.arch(), layout.dtype, layout.max_context,
                    layout.batch_invariant};
  Arena arena{weights.context()};
  const DeviceMemory memory{arena, config, layout};

 private:
  /// Room for the rows that get logits.
  struct Rows {
    TensorView features;  // the head's inputs
    TensorView logits;
  };

  DeviceBatch upload(const Pass& pass, const BatchShape& shape);
  void decode(const DeviceBatch& batch);
  void gather(const Pass& pass, const TensorView& features) const;

  BatchInputs inputs_{arena, layout};
  OpChain chain_;
  std::optional<Kernel> take_drawn_;
  TensorView drawn_;
  TensorView step_features_;
  TensorView step_logits_;
  Buffer<std::byte> more_rows_;  // for a batch that asks for more than a row a sequence
  Rows rows_;
  std::map<BatchShape, Graph> graphs_;
  bool has_room_for_graphs_ = true;
};

}  // namespace kjit::models
