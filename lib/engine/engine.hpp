#pragma once

#include "kv_cache/pass.hpp"

namespace kjit::models {

/// One model's memory for a cache. Its engines share it, so they may take turns.
class Buffers {
 public:
  virtual ~Buffers() = default;

  /// Gives the place of the batch's logits. If it throws, the last batch's are still there.
  virtual ConstTensorView begin_batch(int logit_rows) = 0;

  /// Makes a pass's copies of pages and slots. One with no pieces also ends those that were made ahead.
  virtual void prepare(const Pass& pass) = 0;

  TensorView drawn;          // [device::Drawn::count, the layout's rows]
  TensorView hidden_states;  // [the layout's taps, chunk, hidden], of the latest pass's tokens
  TensorView tapped;         // another model's, which this one's steps read
};

/// Computes a prepared pass: its pages and slots, its logits and its hidden states.
class Engine {
 public:
  virtual ~Engine() = default;
  virtual void run(const Pass& pass) = 0;
};

}  // namespace kjit::models
