// A model's weights and one sequence's context, on the GPU.
#pragma once

#include <kjit/runtime/context.hpp>

#include "models/engine.hpp"

namespace kjit::models {

class DeviceModel {
 public:
  DeviceModel(const Context& gpu, const Checkpoint& checkpoint, int context_tokens);

  /// Uninitialised, and freed with the model.
  TensorView allocate(DType dtype, const Dims& shape);

  void reset();

  /// Throws, and so does `require_sound` until a reset.
  [[noreturn]] void fail_without_token();

  /// Throws if a step is known to have gone wrong since then.
  void require_sound() const;

  /// What a layer keeps of the tokens so far.
  struct Memory {
    TensorView keys;  // [1, KV heads, context, dim]
    TensorView values;
    TensorView recent;  // inputs of the convolution
    TensorView state;
  };

  ModelConfig config;
  int max_context;
  Context context;
  Stream stream{context};
  Weights<TensorView> weights;
  std::vector<Memory> memories;
  TensorView counters;  // of i32: the next token's position, and the length of the context with it
  TensorView token;     // the next
  TensorView logits;    // [1, padded vocabulary]
  TensorView gave_up;   // an i32 that the megakernel sets if a wait is too long
  mutable PinnedBuffer<int> spoilt{context, 1};  // the same, for the host

 private:
  /// The pool would keep a model's memory from other processes. This also runs if the constructor fails.
  struct MemoryReturn {
    ~MemoryReturn();

    const DeviceModel& model;
  };

  bool without_token_ = false;
  MemoryReturn memory_return_{*this};
  std::vector<Buffer<std::byte>> buffers_;
};

}  // namespace kjit::models
