#pragma once

#include "models/pass.hpp"

namespace kjit::models {

/// Holds a cache's memory, and computes the passes that its ledger plans.
class Engine {
 public:
  virtual ~Engine() = default;

  /// Gives the place of the batch's logits. If it throws, the last batch's are still there.
  virtual ConstTensorView begin_batch(int logit_rows) = 0;

  virtual void run(const Pass& pass) = 0;

  /// The recurrent state.
  virtual void copy_slot(int from, int to) = 0;
};

}  // namespace kjit::models
