#include "models/engines/op_chain.hpp"

#include "ops/quant/quant_linear.hpp"
#include "ops/quant/rounded_rows.hpp"

namespace kjit::models {

OpChain::OpChain(Arena& arena, const Parts& parts, int tokens)
    : stream_{arena.stream}, parts_{parts}, capacity_{tokens} {
  int prepared = 0;
  for (const Attention* step : parts.config.steps_of<Attention>())
    prepared = std::max(prepared, step->outputs());
  for (const Delta* step : parts.config.steps_of<Delta>()) prepared = std::max(prepared, step->channels());
  arena.add(own_hidden_, DType::bf16, {tokens, parts.config.hidden});
  arena.add(x_, DType::bf16, {tokens, parts.plan.widest});
  arena.add(spare_, DType::bf16, {tokens, parts.plan.widest});
  arena.add(prepared_, DType::bf16, {tokens, prepared});
  arena.add(scale_scratch_, DType::f32,
            ops::RoundedRows{tokens, parts.config.hidden, device::fp8_group}.scales());
}

void OpChain::allocate_workspace(Arena& arena, std::initializer_list<DeviceBatch> largest) {
  const ComposedPlan::Product& head = parts_.plan.head;
  measured_ =
      std::max<std::size_t>(16, head.packed ? ops::preparation_bytes((*head.packed).spec(), capacity_) : 0);
  for (const DeviceBatch& batch : largest) {
    begin(batch, own_hidden_);
    run_calls(0, parts_.plan.calls.size());
  }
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
  begin(batch, own_hidden_);
  embed();
  return run_calls(0, parts_.plan.calls.size());
}

void OpChain::begin(const DeviceBatch& batch, const TensorView& hidden) {
  batch_ = &batch;
  hidden_ = rows(hidden, parts_.config.hidden);
}

void OpChain::embed() {
  const ModelConfig& config = parts_.config;
  execute(parts_.plan.embed,
          {batch_->tokens, parts_.weights[config.lookup.table].slice(0, 0, config.vocabulary), hidden_});
}

TensorView OpChain::run_calls(std::size_t first, std::size_t end) {
  for (const ComposedPlan::Call& each : std::span{parts_.plan.calls}.subspan(first, end - first))
    std::visit([&](const auto& how) { call(how); }, each);
  return x_;
}

void OpChain::project_logits(const TensorView& features, const TensorView& logits) {
  const std::int64_t count = logits.shape[0];
  for (std::int64_t first = 0; first < count; first += capacity_) {
    const std::int64_t end = std::min(first + capacity_, count);
    multiply(parts_.plan.head, {.x = features.slice(0, first, end), .y = logits.slice(0, first, end)});
  }
  if (parts_.plan.cap_logits && count > 0)
    parts_.plan.cap_logits->launch(stream_, {.grid = {count, 64}, .block = 256, .dependent = true},
                                   logits.data);
}

void OpChain::call(const ComposedPlan::Normalize& how) {
  const RmsNormSpec& spec = (*how.op).spec();
  const TensorView weight = parts_.weights[how.step.weight];
  const TensorView x = turn(spec.hidden);
  TensorView y = x_;
  if (spec.fp8) {
    y.dtype = DType::e4m3;
    x_scales_ = shaped(scale_scratch_, ops::RoundedRows{y.shape[0], spec.hidden, spec.group_size}.scales());
  }
  if (how.post_weight) {
    execute(how.op, {x, weight, y, hidden_, hidden_, parts_.weights[how.post_weight], x_scales_});
  } else {
    execute(how.op, {.x = hidden_, .weight = weight, .y = y, .scales = x_scales_});
  }
}

void OpChain::multiply(const ComposedPlan::Product& how, QuantLinear::Args more) {
  const DeviceWeights::Tensors& own = parts_.weights.tensors(how.weight);
  if (how.plain) return execute(how.plain, {more.x, own.values, more.y, more.bias, more.residual});
  more.weight = own.values;
  more.scales = own.scales;
  more.zeros = own.zeros;
  more.order = own.order;
  more.workspace = workspace_;
  if (ops::is_rounded((*how.packed).spec())) more.input_scale = own.input_scale;
  execute(how.packed, more);
}

void OpChain::call(const ComposedPlan::Project& how) {
  const Projection& step = how.step;
  TensorView x = step.residual ? x_ : turn(how.gate ? 2 * step.outputs : padded_rows(step.outputs));
  const TensorView x_scales = std::exchange(x_scales_, {});
  if (x_scales) x.dtype = DType::e4m3;
  const TensorView y = step.residual ? hidden_ : x_;
  const TensorView bias = parts_.weights[step.bias];
  std::int64_t first = 0;
  for (const ComposedPlan::Product& product : how.products) {
    const std::int64_t end = first + product.weight->shape[0];
    multiply(product, {.x = x,
                       .y = y.slice(1, first, std::min(end, y.shape[1])),
                       .bias = bias ? bias.slice(0, first, end) : TensorView{},
                       .residual = step.residual ? hidden_ : TensorView{},
                       .x_scales = x_scales});
    first = end;
  }
  if (!how.gate) return;
  turn(step.outputs);
  execute(how.gate,
          {.x = y.slice(1, step.outputs, y.shape[1]), .gate = y.slice(1, 0, step.outputs), .y = x_});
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
  const int singles = how.one ? batch.shape.singles : 0;
  const auto first = [&](const TensorView& all) { return all.slice(0, 0, singles); };
  const auto rest = [&](const TensorView& all) { return all.slice(0, singles, all.shape[0]); };
  if (singles > 0)
    execute(how.one,
            {first(query), keys, values, first(x_), first(batch.lengths), first(table), {}, workspace_});
  if (singles < batch.shape.sequences)
    execute(how.many,
            {query, keys, values, x_, rest(batch.offsets), rest(batch.lengths), rest(table), {}, workspace_});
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
