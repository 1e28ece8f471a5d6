#include "engine/composed/op_chain.hpp"

#include "model/tensor_parallel/ranks_state.hpp"
#include "ops/quant/quant_linear.hpp"
#include "ops/quant/rounded_rows.hpp"

namespace kjit::models {

OpChain::OpChain(Arena& arena, const Parts& parts, int tokens)
    : stream_{arena.stream},
      parts_{parts},
      capacity_{tokens},
      buffers_(parts.plan.buffers),
      held_(buffers_.size()),
      multiprocessors_{arena.context.device().multiprocessors} {
  int prepared = parts.plan.widest_ungated;
  for (const Attention* step : parts.config.ops_of<Attention>())
    prepared = std::max({prepared, step->outputs(), step->head_dim});
  for (const DeltaNet* step : parts.config.ops_of<DeltaNet>())
    prepared = std::max(prepared, step->channels());
  for (const Mamba* step : parts.config.ops_of<Mamba>()) prepared = std::max(prepared, step->channels());
  for (const TokenGate* step : parts.config.ops_of<TokenGate>())
    prepared = std::max({prepared, parts.config.hidden, step->outputs()});
  if (const auto latents = parts.config.ops_of<Mla>(); !latents.empty()) {
    const Mla& step = *latents[0];
    arena.add(latents_, DType::bf16,
              {tokens, step.query_heads * std::max(step.latent_dim(), step.query_dim())});
  }
  if (const auto mixtures = parts.config.ops_of<Moe>(); !mixtures.empty()) {
    const Moe& step = *mixtures[0];
    if (step.shared) prepared = std::max(prepared, parts.config.hidden);
    arena.add(router_logits_, DType::f32, {tokens, padded_rows(step.router.outputs)});
    arena.add(chosen_, DType::i32, {tokens, step.routing.top_k});
    arena.add(chosen_weights_, DType::f32, chosen_.shape);
  }
  if (parts.layout.shares_keys()) {
    int heads = 0;
    int outputs = 0;
    for (const Attention* step : parts.config.ops_of<Attention>()) {
      heads = std::max(heads, step->query_heads);
      outputs = std::max(outputs, step->outputs());
    }
    arena.add(halves_, DType::bf16, {2, parts.layout.rows, outputs});
    arena.add(half_lse_, DType::f32, {2, parts.layout.rows, heads});
  }
  if (has_joint_norms(parts.config)) arena.add(joint_squares_, DType::f32, {tokens, 2});
  arena.add(own_hidden_, DType::bf16, {tokens, parts.config.hidden});
  arena.add(prepared_, DType::bf16, {tokens, prepared});
  for (Held& buffer : buffers_) {
    arena.add(buffer.values, DType::bf16, {tokens, parts.plan.widest});
    arena.add(buffer.scales, DType::f32,
              ops::RoundedRows{tokens, parts.config.hidden, device::fp8_group}.scales());
  }
}

void OpChain::allocate_workspace(Arena& arena, const BatchInputs& inputs) {
  const ComposedPlan::Product& head = parts_.plan.head;
  measured_ =
      std::max<std::size_t>(16, head.packed ? ops::preparation_bytes((*head.packed).spec(), capacity_) : 0);
  for (const BatchShape& shape : inputs.largest()) {
    const DeviceBatch batch = inputs.view(shape);
    begin(batch, own_hidden_);  // with no embedding, whose table a quantiser's block lacks
    run_until(nullptr);
  }
  arena.add(workspace_, DType::u8, {*std::exchange(measured_, {})});
  arena.add(side_workspace_, DType::u8, {prefill_bytes_});
  arena.allocate("the cache's workspace");
}

TensorView OpChain::run(const DeviceBatch& batch) {
  begin(batch, own_hidden_);
  if (parts_.plan.embed) embed();
  return run_until(nullptr);
}

void OpChain::begin(const DeviceBatch& batch, const TensorView& hidden, const Step* first) {
  batch_ = &batch;
  next_ = 0;
  while (first != nullptr && current().step != first) ++next_;
  hidden_ = rows(hidden, parts_.config.hidden);
}

void OpChain::embed() {
  const ModelConfig& config = parts_.config;
  const Weight& table = config.lookup.table;
  count_from(config.first_token, batch_->tokens);
  execute(parts_.plan.embed, {batch_->tokens, parts_.weights[table].slice(0, 0, table->rows()), hidden_});
  if (!config.ops_of<TokenGate>().empty()) count_from(-config.first_token, batch_->tokens);
  if (config.ranks) all_reduce(hidden_);
}

void OpChain::count_from(int first, const TensorView& ids) const {
  const auto count = static_cast<int>(ids.shape.elements());
  if (first != 0) launch("count_from", threads_for(count), ids.data, count, first);
}

void OpChain::all_reduce(const TensorView& terms) const {
  if (!measured_) state_of(*parts_.config.ranks).sum(terms, &stream_);
}

void OpChain::run_next() {
  std::visit([&](const auto& how) { call(how); }, current().how);
  if (current().step != nullptr && current().step->all_reduce) all_reduce(held_[current().to].values);
  ++next_;
}

TensorView OpChain::run_until(const Step* step) {
  const std::vector<ComposedPlan::Call>& calls = parts_.plan.calls;
  while (next_ < calls.size() && (step == nullptr || current().step != step)) run_next();
  if (next_ < calls.size()) return input().values;
  return parts_.config.head.norm.weight ? held_[calls.back().to].values : hidden_;
}

void OpChain::finish() {
  while (next_ + 1 < parts_.plan.calls.size()) run_next();
  if (current().from != ComposedPlan::hidden_state) run_next();  // the head's norm adds a last term
}

void OpChain::call(const ComposedPlan::Tap& how) {
  const auto chunks = static_cast<int>(hidden_.shape.elements() / 8);
  launch("copy_chunks", threads_for(chunks), parts_.hidden_states.slice(0, how.index, how.index + 1).data,
         hidden_.data, chunks);
}

device::GatheredPart OpChain::part_of(const Gather::Part& part) const {
  using enum Gather::From;
  const TensorView rows = part.from == table      ? parts_.weights[part.table]
                          : part.from == tap      ? parts_.tapped.slice(0, part.tap, part.tap + 1)
                          : part.from == previous ? parts_.storage.of(nullptr).pages[0]
                                                  : TensorView{};
  return {rows.data,
          parts_.weights[part.norm.weight].data,
          part.from,
          part.width,
          part.table ? part.table->rows() : 0,
          static_cast<float>(part.norm.epsilon),
          part.norm.kind == NormWeight::one_plus};
}

void OpChain::call(const ComposedPlan::Collect& /*how*/) {
  const int kept_width = parts_.config.kept_width;
  device::GatherParams params{.pass =
                                  batch_->as_params(kept_width > 0 ? parts_.storage.of(nullptr).group : 0)};
  std::int64_t parts = 1;
  if (const auto* gather = current().step->as<Gather>()) {
    parts = std::ssize(gather->parts);
    for (int i = 0; i < parts; ++i) params.parts[i] = part_of(gather->parts[i]);
    params.pitch = gather->outputs();
    params.y = (current().step->adds() ? hidden_ : output(params.pitch)).data;
  } else {
    params.parts[0] = part_of({Gather::From::zeros, kept_width, current().step->as<Keep>()->norm});
    params.parts[0].rows = input().values.data;
    params.parts[0].from = Gather::From::tap;
    params.pitch = kept_width;
    params.y = parts_.storage.of(nullptr).pages[0].data;
    params.to_pages = true;
  }
  launch("gather_rows",
         {.grid = {batch_->shape.tokens, parts}, .block = device::gather_threads, .dependent = true}, params);
}

void OpChain::project_logits(const TensorView& features, const TensorView& logits) {
  const ModelConfig& config = parts_.config;
  if (!config.head.weight) return;
  const std::int64_t count = logits.shape[0];
  const TensorView own =
      logits.slice(1, config.first_token, config.first_token + config.head.weight->shape[0]);
  if (config.ranks) stream_.fill(logits.data, std::byte{0}, bytes_of(logits));
  for (std::int64_t first = 0; first < count; first += capacity_) {
    const std::int64_t end = std::min(first + capacity_, count);
    multiply(parts_.plan.head, {.x = features.slice(0, first, end), .y = own.slice(0, first, end)});
  }
  if (config.ranks) state_of(*config.ranks).sum(logits, &stream_);
  if (config.head.cap && count > 0)
    launch("cap_logits", {.grid = {count, 64}, .block = 256, .dependent = true}, logits.data);
}

void OpChain::call(const ComposedPlan::Normalize& how) {
  const RmsNormSpec& spec = (*how.op).spec();
  output(spec.hidden);
  Held& y = held_[current().to];
  if (spec.fp8) {
    y.values.dtype = DType::e4m3;
    y.scales = shaped(buffers_[current().to].scales,
                      ops::RoundedRows{hidden_.shape[0], spec.hidden, spec.group_size}.scales());
  }
  const TensorView residual = spec.residual ? hidden_ : TensorView{};
  const TensorView x = input().values.slice(1, 0, spec.hidden);
  execute(how.op, {x, parts_.weights[how.step.weight], y.values, residual, residual,
                   parts_.weights[how.post.weight], y.scales, parts_.weights[how.post.rescale]});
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

void OpChain::project(const ComposedPlan::Project& how, const Held& x, const TensorView& y,
                      const TensorView& residual) {
  const Projection& step = how.step;
  const TensorView products = how.gate ? rows(prepared_, 2 * step.outputs) : y;
  const TensorView bias = parts_.weights[step.bias];
  std::int64_t first = 0;
  for (const ComposedPlan::Product& product : how.products) {
    const std::int64_t end = first + product.weight->shape[0];
    multiply(product, {.x = x.values,
                       .y = products.slice(1, first, std::min(end, products.shape[1])),
                       .bias = bias ? bias.slice(0, first, end) : TensorView{},
                       .residual = residual,
                       .x_scales = x.scales});
    first = end;
  }
  if (how.gate)
    execute(how.gate, {y,
                       {{"gate", products.slice(1, 0, step.outputs)},
                        {"up", products.slice(1, step.outputs, 2 * step.outputs)}}});
}

void OpChain::call(const ComposedPlan::Project& how) {
  if (adds_itself(*current().step)) return project(how, input(), hidden_, hidden_);
  project(how, input(), output(padded_rows(how.step.outputs)));
}

TensorView OpChain::route(const ComposedPlan::Mix& how) {
  const TensorView x = side();
  const RouteExpertsSpec& routing = how.step.routing;
  const TensorView logits = shaped(router_logits_, {x.shape[0], padded_rows(how.step.router.outputs)});
  const TensorView chosen = shaped(chosen_, {x.shape[0], routing.top_k});
  project(how.router, {x}, logits);
  execute(how.route, {logits.slice(1, 0, routing.experts), chosen, shaped(chosen_weights_, chosen.shape),
                      parts_.weights[how.step.bias], parts_.weights[how.step.scales]});
  return chosen;
}

void OpChain::call(const ComposedPlan::Mix& how) {
  const Moe& step = how.step;
  const DeviceWeights::Tensors gate_up = parts_.weights.stacked(step.gate_up);
  const DeviceWeights::Tensors down = parts_.weights.stacked(step.down);
  const bool adds = adds_itself(*current().step);
  const TensorView x = input().values;
  const TensorView chosen = route(how);
  count_from(step.first_expert, chosen);
  Experts::Args args{.x = x,
                     .chosen = chosen,
                     .weights = rows(chosen_weights_, step.routing.top_k),
                     .gate_up = gate_up.values,
                     .down = down.values,
                     .y = adds ? hidden_ : output(step.inputs()),
                     .workspace = workspace_,
                     .residual = adds ? hidden_ : TensorView{},
                     .gate_up_scales = gate_up.scales,
                     .down_scales = down.scales,
                     .gate_up_zeros = gate_up.zeros,
                     .down_zeros = down.zeros};
  if (step.down_bias) {
    args.gate_up_bias = shaped(parts_.weights[step.gate_up_bias],
                               {step.down->stack, step.gate_up->shape[0] / step.down->stack});
    args.down_bias = shaped(parts_.weights[step.down_bias], {step.down->stack, step.inputs()});
  }
  if (step.shared) {
    const TensorView inner = rows(buffers_[current().to].values, step.shared->expand.outputs);
    const TensorView outputs = rows(prepared_, parts_.config.hidden);
    project(how.shared[0], {x}, inner);
    project(how.shared[1], {inner}, outputs);
    args.shared = outputs;
  }
  if (step.shared && step.shared->gated)
    args.shared_gate = {static_cast<const float*>(router_logits_.data) + step.routing.experts,
                        DType::f32,
                        x.device,
                        {x.shape[0]},
                        {padded_rows(step.router.outputs)}};
  execute(how.experts, args);
}

void OpChain::call(const ComposedPlan::Sum& how) {
  execute(how.op, {output(parts_.config.hidden), {{"x", input().values}, {"side", side()}}});
}

void OpChain::call(const ComposedPlan::GateByToken& how) {
  const TokenGate& step = how.step;
  const auto look_up = [&](const auto& op, const Weight& table, const TensorView& y) {
    execute(op, {batch_->tokens, parts_.weights[table].slice(0, 0, table->rows()), y});
    return y;
  };
  const TensorView y = output(step.outputs());
  project(how.project, {look_up(how.embed, step.embedding.table, rows(prepared_, parts_.config.hidden))}, y);
  const TensorView own = look_up(how.look_up, step.own.table, rows(prepared_, step.outputs()));
  execute(how.gate, {y,
                     {{"gate", input().values},
                      {"projected", y},
                      {"weight", parts_.weights[step.norm.weight]},
                      {"own", own}}});
}

}  // namespace kjit::models
