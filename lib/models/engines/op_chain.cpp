#include "models/engines/op_chain.hpp"

namespace kjit::models {

OpChain::OpChain(Arena& arena, const Parts& parts, int tokens) : stream_{arena.stream}, parts_{parts} {
  int prepared = 0;
  for (const Attention* step : parts.config.steps_of<Attention>())
    prepared = std::max(prepared, step->outputs());
  for (const Delta* step : parts.config.steps_of<Delta>()) prepared = std::max(prepared, step->channels());
  arena.add(hidden_, DType::bf16, {tokens, parts.config.hidden});
  arena.add(x_, DType::bf16, {tokens, parts.plan.widest});
  arena.add(spare_, DType::bf16, {tokens, parts.plan.widest});
  arena.add(prepared_, DType::bf16, {tokens, prepared});
}

void OpChain::allocate_workspace(Arena& arena, std::initializer_list<DeviceBatch> largest) {
  measured_ = 16;
  for (const DeviceBatch& batch : largest) run(batch);
  arena.add(workspace_, DType::u8, {*std::exchange(measured_, {})});
  arena.allocate("the cache's workspace");
}

template <class Spec>
void OpChain::execute(const ComposedPlan::Shared<Spec>& op, const typename Spec::Args& args) {
  if (measured_) {
    measured_ = std::max(*measured_, (*op).workspace_bytes(args));
  } else {
    (*op).execute(stream_, args);
  }
}

TensorView OpChain::turn(int width) {
  std::swap(x_, spare_);
  x_ = rows(x_, width);
  return spare_;
}

TensorView OpChain::run(const DeviceBatch& batch) {
  const ModelConfig& config = parts_.config;
  batch_ = &batch;
  hidden_ = rows(hidden_, config.hidden);
  execute(parts_.plan.embed,
          {batch.tokens, parts_.weights[config.lookup.table].slice(0, 0, config.vocabulary), hidden_});
  for (const ComposedPlan::Call& each : parts_.plan.calls)
    std::visit([&](const auto& how) { call(how); }, each);
  return x_;
}

void OpChain::call(const ComposedPlan::Normalize& how) {
  const TensorView weight = parts_.weights[how.step.weight];
  const TensorView x = turn(parts_.config.hidden);
  if (how.post_weight) {
    execute(how.op, {x, weight, x_, hidden_, hidden_, parts_.weights[how.post_weight]});
  } else {
    execute(how.op, {hidden_, weight, x_});
  }
}

void OpChain::call(const ComposedPlan::Project& how) {
  const Projection& step = how.step;
  const TensorView x = step.residual ? x_ : turn(padded_rows(step.outputs));
  execute(how.op, {x, parts_.weights[step.weight], step.residual ? hidden_ : x_, parts_.weights[step.bias],
                   step.residual ? hidden_ : TensorView{}});
}

void OpChain::call(const ComposedPlan::Attend& how) {
  const Attention& step = how.step;
  const DeviceBatch& batch = *batch_;
  const auto& [group, keys, values] = parts_.memory[step];
  const TensorView inputs = turn(step.outputs());
  const int first_value = step.query_rows() + step.key_rows();
  const TensorView heads =
      inputs.slice(1, 0, step.query_rows())
          .reshape({inputs.shape[0], step.query_heads, step.query_rows() / step.query_heads});
  const TensorView query = rows(prepared_, step.outputs());

  execute(how.rotate_and_cache.at(batch.shape.reach),
          {.query_weight = parts_.weights[step.query_norm.weight],
           .key_weight = parts_.weights[step.key_norm],
           .query = query,
           .positions = batch.positions,
           .query_in = heads.slice(2, 0, step.head_dim),
           .key_in = inputs.slice(1, step.query_rows(), first_value),
           .value_in = inputs.slice(1, first_value, step.inputs()),
           .key_cache = keys,
           .value_cache = values,
           .slots = batch.groups[group].places});
  const TensorView& table = batch.groups[group].table;
  if (batch.shape.decodes) {
    execute(how.one, {query, keys, values, x_, batch.lengths, table, {}, workspace_});
  } else {
    execute(how.many, {query, keys, values, x_, batch.offsets, batch.lengths, table, {}, workspace_});
  }
  if (step.gated)
    execute(how.gate, {.x = x_, .gate = heads.slice(2, step.head_dim, heads.shape[2]), .y = x_});
}

void OpChain::call(const ComposedPlan::Recur& how) {
  const Delta& step = how.step;
  const DeviceWeights& weights = parts_.weights;
  const TensorView inputs = turn(step.outputs());
  const TensorView channels = rows(prepared_, step.channels());
  const int first_value = 2 * step.key_rows();
  const int first_b = step.first_a() + step.value_heads;

  // With one slot, the kernels need not look it up.
  const bool alone = parts_.layout.sequences == 1;
  const auto states = [&](const TensorView& slots) {
    return alone ? slots.reshape(Dims{std::span{slots.shape}.subspan(1)}) : slots;
  };
  const TensorView offsets = alone ? TensorView{} : batch_->offsets;
  const TensorView slots = alone ? TensorView{} : batch_->slots;

  execute(how.convolve, {inputs.slice(1, 0, step.channels()), weights[step.taps],
                         states(parts_.memory[step].recent), channels, offsets, slots});
  execute(how.rule, {.query = channels.slice(1, 0, step.key_rows()),
                     .key = channels.slice(1, step.key_rows(), first_value),
                     .value = channels.slice(1, first_value, step.channels()),
                     .a = inputs.slice(1, step.first_a(), first_b),
                     .b = inputs.slice(1, first_b, step.inputs()),
                     .a_log = weights[step.a_log],
                     .dt_bias = weights[step.dt_bias],
                     .state = states(parts_.memory[step].state),
                     .output = x_,
                     .workspace = workspace_,
                     .offsets = offsets,
                     .slots = slots});
  execute(how.gate,
          {x_, inputs.slice(1, step.channels(), step.first_a()), weights[step.output_norm.weight], x_});
}

}  // namespace kjit::models
