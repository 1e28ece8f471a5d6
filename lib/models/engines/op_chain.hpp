#pragma once

#include "models/engines/batch_inputs.hpp"
#include "models/engines/composed_plan.hpp"
#include "models/engines/device_memory.hpp"
#include "models/engines/device_weights.hpp"

namespace kjit::models {

/// Queues a plan's ops for a batch. It only launches kernels, so a graph can record it, but for the sums of
/// ranks.
class OpChain {
 public:
  struct Parts {
    const ModelConfig& config;
    const ComposedPlan& plan;
    const DeviceWeights& weights;
    const DeviceMemory& memory;
    const CacheLayout& layout;
  };

  /// The arena is yet to allocate its scratch, for so many tokens.
  OpChain(Arena& arena, const Parts& parts, int tokens);

  /// After the scratch.
  void allocate_workspace(Arena& arena, std::initializer_list<DeviceBatch> largest);

  /// Gives the head's input for each token.
  TensorView run(const DeviceBatch& batch);

  // The same in parts. The hidden state may be the caller's.
  void begin(const DeviceBatch& batch, const TensorView& hidden);
  void embed();
  TensorView run_calls(std::size_t first, std::size_t end);

  /// Gives the chosen experts of each token of x.
  TensorView route(const ComposedPlan::Mix& how, const TensorView& x);

  void project_logits(const TensorView& features, const TensorView& logits);

 private:
  void call(const ComposedPlan::Normalize& how);
  void call(const ComposedPlan::Project& how);
  void call(const ComposedPlan::Attend& how);
  void call(const ComposedPlan::AttendToLatents& how);
  void call(const ComposedPlan::Recur& how);
  void call(const ComposedPlan::Mix& how);
  void call(Sum step);

  /// Takes `first` from each, in place.
  void count_from(int first, const TensorView& ids) const;

  /// A gate that is not the product's own takes its inputs from `ungated`.
  void project(const ComposedPlan::Project& how, const TensorView& x, const TensorView& y,
               const TensorView& ungated = {});

  /// `more` has what is not the weight's own.
  void multiply(const ComposedPlan::Product& how, QuantLinear::Args more);

  template <class Spec>
  void execute(const ComposedPlan::Shared<Spec>& op, const typename Spec::Args& args);

  TensorView rows(const TensorView& scratch, int width) const {
    return shaped(scratch, {batch_->shape.tokens, width});
  }

  /// Makes x the scratch that it is not now, and gives what it was.
  TensorView turn(int width);

  const Stream& stream_;
  Parts parts_;
  int capacity_;
  TensorView own_hidden_;
  TensorView hidden_;
  TensorView spare_;
  TensorView x_;
  TensorView scale_scratch_;
  TensorView x_scales_;  // while x is in FP8
  TensorView prepared_;  // rotated queries, convolved channels, or a shared expert's outputs
  TensorView latents_;   // a latent attention's queries, and then its outputs
  TensorView router_logits_;
  TensorView chosen_;
  TensorView chosen_weights_;
  TensorView workspace_;
  const DeviceBatch* batch_ = nullptr;
  std::optional<std::size_t> measured_;  // while it is set, nothing is launched
};

}  // namespace kjit::models
