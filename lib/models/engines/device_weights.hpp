#pragma once

#include <map>

#include <kjit/models/model.hpp>

#include "models/checkpoint.hpp"
#include "models/engines/arena.hpp"

namespace kjit::models {

/// A model's weights on the GPU. Any stream may use them once they have been filled.
class DeviceWeights {
 public:
  DeviceWeights(const Compiler& its_compiler, const ModelConfig& config);

  void read(const Checkpoint& checkpoint, const LoadProgress& progress);
  void randomize(const ModelConfig& config);

  /// An empty view for no weight.
  TensorView operator[](const Weight& weight) const { return weight ? tensors_.at(weight) : TensorView{}; }

  const Context& context() const { return arena_.context; }

  const Compiler compiler;

 private:
  Arena arena_;
  std::map<Weight, TensorView> tensors_;
};

}  // namespace kjit::models
