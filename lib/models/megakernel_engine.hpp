// Takes steps with the megakernel, and leaves the rest to the engine whose model it shares.
#pragma once

#include <future>

#include <kjit/runtime/event.hpp>

#include "kernels_src/megakernel/params.h"
#include "models/device_model.hpp"
#include "models/megakernel_plan.hpp"

namespace kjit::models {

class MegakernelEngine final : public Engine {
 public:
  /// Throws Unavailable if it cannot serve. `host` must outlive it.
  MegakernelEngine(const Compiler& compiler, DeviceEngine& host, int max_blocks);
  MegakernelEngine(const MegakernelEngine&) = delete;
  MegakernelEngine& operator=(const MegakernelEngine&) = delete;
  ~MegakernelEngine() override;

  /// Compiles on another thread, so that the constructor finds the kernel in memory. Errors are left to that.
  static std::future<void> compile_ahead(const Compiler& compiler, const ModelConfig& config, int max_blocks);

  void reset() override { host_.reset(); }
  void prefill(std::span<const int> tokens, int position, bool last) override {
    host_.prefill(tokens, position, last);
  }
  std::vector<float> logits() const override { return host_.logits(); }

  void step(int token, int position) override;
  void draw_and_step(const Run& run, int position) override;
  std::string trace_step(int token, int position);

 private:
  using Params = device::megakernel::Params;

  void allocate_channels();

  /// Clears every packet, at the start and when the 32 bits of phase numbers run out. It waits for the GPU.
  void restart_phases();

  /// For a launch of up to `steps`, with phase numbers that no packet in the channels has.
  Params next_launch(int token, int position, int steps);
  void launch(const Params& params) const;

  /// Waits for the token of a launch's step, or for the launch to end without it.
  std::optional<int> await_token(const Params& params, int step) const;

  DeviceEngine& host_;
  DeviceModel& model_ = host_.model();
  MegakernelPlan plan_;
  Kernel kernel_;
  PinnedBuffer<device::megakernel::Mailbox> mailbox_{model_.context, 1};
  Event ended_{model_.context};
  TensorView channels_;
  Params fixed_{};
  std::uint32_t last_phase_ = 0;
};

}  // namespace kjit::models
