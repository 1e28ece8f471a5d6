#pragma once

#include "engine/composed/batch_inputs.hpp"
#include "engine/composed/plan.hpp"
#include "engine/device_weights.hpp"
#include "kv_cache/device_storage.hpp"

namespace kjit::models {

/// Queues a plan's ops for a batch. It only launches kernels, so a graph can record it, but for an
/// all-reduce.
class OpChain {
 public:
  struct Parts {
    const ModelConfig& config;
    const ComposedPlan& plan;
    const DeviceWeights& weights;
    const DeviceStorage& storage;
    const CacheLayout& layout;
    TensorView hidden_states{};  // for the plan's taps
    TensorView tapped{};
  };

  /// The arena is yet to allocate its scratch, for so many tokens.
  OpChain(Arena& arena, const Parts& parts, int tokens);

  /// After the scratch.
  void allocate_workspace(Arena& arena, const BatchInputs& inputs);

  /// Gives the head's input for each token.
  TensorView run(const DeviceBatch& batch);

  // The same in parts. The hidden state may be the caller's, and that of a later step.
  void begin(const DeviceBatch& batch, const TensorView& hidden, const Step* first = nullptr);
  void embed();

  /// Goes on up to a step, and gives its input; with none, as `run` does.
  TensorView run_until(const Step* step);

  /// Goes on until the hidden state is whole.
  void finish();

  /// Gives each token's chosen experts, for the call that is next.
  TensorView route(const ComposedPlan::Mix& how);

  void project_logits(const TensorView& features, const TensorView& logits);

  /// One of the plan's kernels.
  void launch(std::string_view name, const LaunchConfig& config, const auto&... arguments) const {
    if (!measured_) parts_.plan.kernels.at(name).launch(stream_, config, arguments...);
  }
  static LaunchConfig threads_for(int count) { return {.grid = ceil_div(count, 256), .block = 256}; }

 private:
  /// What a buffer holds.
  struct Held {
    TensorView values;
    TensorView scales;  // if those are in FP8
  };

  void run_next();
  void call(const ComposedPlan::Normalize& how);
  void call(const ComposedPlan::Project& how);
  void call(const ComposedPlan::Attend& how);
  void call(const ComposedPlan::AttendToLatents& how);
  void call(const ComposedPlan::Recur& how);
  void call(const ComposedPlan::Scan& how);
  void call(const ComposedPlan::Sum& how);
  void call(const ComposedPlan::GateByToken& how);
  void call(const ComposedPlan::Mix& how);
  void call(const ComposedPlan::Tap& how);
  void call(const ComposedPlan::Collect& how);

  /// Where a recurrence's ops find their sequences.
  struct Sequences {
    TensorView state;
    TensorView offsets;
    TensorView slots;
  };
  Sequences sequences_of(const void* op, int part) const;

  /// Gives the channels.
  TensorView convolve(const auto& how);
  void normalize_jointly(const Attention& step, const TensorView& heads) const;
  void attend(const ComposedPlan::Attend& how, const TensorView& query, const TensorView& y);

  /// For the sequences from `first` on.
  DeviceStorage::Kept widen(const Attention& step, int first) const;

  device::GatheredPart part_of(const Gather::Part& part) const;
  void all_reduce(const TensorView& terms) const;

  /// Takes `first` from each, in place.
  void count_from(int first, const TensorView& ids) const;

  void project(const ComposedPlan::Project& how, const Held& x, const TensorView& y,
               const TensorView& residual = {});

  /// `more` has what is not the weight's own.
  void multiply(const ComposedPlan::Product& how, QuantLinear::Args more);

  template <class Spec>
  void execute(const ComposedPlan::Shared<Spec>& op, const typename Spec::Args& args) {
    if (measured_) {
      measured_ = std::max(*measured_, (*op).workspace_bytes(args));
      if (std::same_as<Spec, PrefillAttentionSpec>)
        prefill_bytes_ = std::max(prefill_bytes_, (*op).workspace_bytes(args));
    } else {
      (*op).execute(stream_, args);
    }
  }

  TensorView rows(const TensorView& scratch, int width) const {
    return shaped(scratch, {batch_->shape.tokens, width});
  }

  // Of the call that is next or under way.
  const ComposedPlan::Call& current() const { return parts_.plan.calls[next_]; }
  Held input() const {
    return current().from == ComposedPlan::hidden_state ? Held{hidden_} : held_[current().from];
  }
  TensorView side() const { return held_[current().side].values; }
  TensorView output(int width) {
    return (held_[current().to] = {rows(buffers_[current().to].values, width)}).values;
  }

  const Stream& stream_;
  Parts parts_;
  int capacity_;
  TensorView own_hidden_;
  TensorView hidden_;
  std::vector<Held> buffers_;
  std::vector<Held> held_;
  std::size_t next_ = 0;
  TensorView prepared_;  // rotated queries, convolved channels, ungated products or a shared expert's outputs
  TensorView latents_;   // a latent attention's queries, and then its outputs
  TensorView halves_;    // attention to shared keys, and to the others
  TensorView half_lse_;
  TensorView joint_squares_;
  TensorView router_logits_;
  TensorView chosen_;
  TensorView chosen_weights_;
  TensorView workspace_;
  TensorView side_workspace_;  // for attention beside the singles'
  const DeviceBatch* batch_ = nullptr;
  std::size_t prefill_bytes_ = 16;
  int multiprocessors_;
  std::optional<std::size_t> measured_;  // while it is set, nothing is launched
};

}  // namespace kjit::models
