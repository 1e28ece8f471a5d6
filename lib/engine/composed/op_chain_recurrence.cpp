// The chain's calls of recurrences.

#include "engine/composed/op_chain.hpp"

namespace kjit::models {

OpChain::Sequences OpChain::sequences_of(const void* op, int part) const {
  const TensorView& slots = parts_.storage.of(op).slots[part];
  // With one slot, the kernels need not look it up.
  if (parts_.layout.slots() == 1) return {slots.reshape(Dims{std::span{slots.shape}.subspan(1)}), {}, {}};
  return {slots, batch_->offsets, batch_->slots};
}

TensorView OpChain::convolve(const auto& how) {
  const auto& step = how.step;
  const TensorView channels = rows(prepared_, step.channels());
  const auto [state, offsets, slots] = sequences_of(&step, 0);
  execute(how.convolve,
          {input().values.slice(1, step.first_channel(), step.first_channel() + step.channels()),
           parts_.weights[step.taps], state, channels, offsets, slots, batch_->keep, batch_->snapshots,
           parts_.weights[step.conv_bias]});
  return channels;
}

void OpChain::call(const ComposedPlan::Recur& how) {
  const DeltaNet& step = how.step;
  const DeviceWeights& weights = parts_.weights;
  const TensorView inputs = input().values;
  const TensorView y = output(step.outputs());
  const TensorView channels = convolve(how);
  const int first_value = 2 * step.key_rows();
  const int first_b = step.first_a() + step.value_heads;
  const auto [state, offsets, slots] = sequences_of(&step, 1);
  execute(how.rule, {.query = channels.slice(1, 0, step.key_rows()),
                     .key = channels.slice(1, step.key_rows(), first_value),
                     .value = channels.slice(1, first_value, step.channels()),
                     .a = inputs.slice(1, step.first_a(), first_b),
                     .b = inputs.slice(1, first_b, step.inputs()),
                     .a_log = weights[step.a_log],
                     .dt_bias = weights[step.dt_bias],
                     .state = state,
                     .output = y,
                     .workspace = workspace_,
                     .offsets = offsets,
                     .slots = slots,
                     .keep = batch_->keep,
                     .snapshots = batch_->snapshots});
  execute(how.gate,
          {y, inputs.slice(1, step.channels(), step.first_a()), weights[step.output_norm.weight], y});
}

void OpChain::call(const ComposedPlan::Scan& how) {
  const Mamba& step = how.step;
  const DeviceWeights& weights = parts_.weights;
  const TensorView inputs = input().values;
  const TensorView y = output(step.outputs());
  const TensorView channels = convolve(how);
  const int first_c = step.outputs() + step.group_rows();
  const auto [state, offsets, slots] = sequences_of(&step, 1);
  execute(how.rule, {.x = channels.slice(1, 0, step.outputs()),
                     .b = channels.slice(1, step.outputs(), first_c),
                     .c = channels.slice(1, first_c, step.channels()),
                     .dt = inputs.slice(1, step.first_dt(), step.inputs()),
                     .a_log = weights[step.a_log],
                     .dt_bias = weights[step.dt_bias],
                     .d = weights[step.skip],
                     .state = state,
                     .y = y,
                     .offsets = offsets,
                     .slots = slots,
                     .keep = batch_->keep,
                     .snapshots = batch_->snapshots});
  execute(how.gate, {y, inputs.slice(1, 0, step.outputs()), weights[step.output_norm.weight], y});
}

}  // namespace kjit::models
