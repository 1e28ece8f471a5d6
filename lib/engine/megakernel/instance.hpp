// One shape of the megakernel, with all that it needs on the device.
#pragma once

#include "engine/megakernel/plan.hpp"

namespace kjit::models {

class MegakernelInstance {
 public:
  using Params = device::megakernel::Params;

  /// Compiles it. Throws Unavailable if it cannot serve.
  MegakernelInstance(const ModelConfig& config, const MegakernelShape& shape, const Placement& placement,
                     const Stream& stream);

  int phases() const { return plan_.list.phases; }
  bool screens() const { return plan_.list.head_word > 0; }

  /// It fills in the parameters that are its own.
  void launch(const Params& params) const { launch_from(0, params); }

  /// Gives all logits of a greedy launch's last step, whose hidden state is still in the channels.
  void launch_head(Params params, int step) const;

  /// Leaves no packet with a phase's number.
  void clear_channels() const;

 private:
  void upload_maps() const;
  void launch_from(int word, Params params) const;

  const DeviceWeights& weights_;
  MegakernelShape shape_;
  MegakernelPlan plan_;
  Kernel kernel_;
  TensorView list_;
  TensorView maps_;
  TensorView channels_;
  std::array<int, device::megakernel::channel_count> pitches_{};
  std::array<std::int64_t, device::megakernel::channel_count> starts_{};
  Arena arena_;
};

}  // namespace kjit::models
