#pragma once

#include "engine/composed/op_chain.hpp"
#include "engine/device_buffers.hpp"

namespace kjit::models {

/// Runs a model as separate ops. A small step of decoding is a CUDA graph, recorded when its shape first
/// comes.
class ComposedEngine final : public Engine {
 public:
  explicit ComposedEngine(const DeviceBuffers& buffers);

  void run(const Pass& pass) override;

 private:
  DeviceBatch upload(const Pass& pass, BatchShape shape);
  void decode(const DeviceBatch& batch);
  void gather(const Pass& pass, const TensorView& features) const;

  const DeviceBuffers& buffers_;
  const ModelConfig& config_ = buffers_.config;
  const CacheLayout& layout_ = buffers_.layout;
  const Stream& stream_ = buffers_.arena.stream;
  ComposedPlan plan_{config_,
                     buffers_.weights.compiler.arch(),
                     layout_.dtype,
                     layout_.max_context,
                     {layout_.batch_invariant, layout_.shares_keys(), layout_.taps}};
  Arena arena_{buffers_.arena.context, stream_};
  BatchInputs inputs_{arena_, layout_};
  OpChain chain_{
      arena_,
      {config_, plan_, buffers_.weights, buffers_.storage, layout_, buffers_.hidden_states, buffers_.tapped},
      std::max(layout_.chunk, layout_.rows)};
  const Attention* overlapped_ =
      nullptr;  // one of the steps whose two kinds of attention may run side by side
  std::map<BatchShape, Graph> graphs_;
  bool has_room_for_graphs_ = true;
};

}  // namespace kjit::models
