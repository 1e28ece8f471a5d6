// A trainer's tensors, written over a loaded model's weights.
#pragma once

#include "engine/runner.hpp"
#include "kernels_src/models/convert.h"

namespace kjit::models {

class WeightUpdate {
 public:
  /// Finds the place of every tensor, or throws, naming it. They must last until `write`.
  WeightUpdate(const ModelConfig& config, const std::map<std::string, ConstTensorView>& tensors);

  /// Nothing may be using the model meanwhile. It waits for the GPU.
  void write(const detail::ModelState& model) const;

  struct Copy {
    Weight weight;
    device::WeightCopy how;
    ConstTensorView from;  // flat
  };

 private:
  void write_on_cpu(HostWeights& weights) const;
  void write_on_gpu(DeviceWeights& weights) const;

  std::vector<Copy> copies_;
  std::optional<std::pair<ConstTensorView, ConstTensorView>> tied_;  // that must be equal
};

}  // namespace kjit::models
