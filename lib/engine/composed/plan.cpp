#include "engine/composed/plan.hpp"

#include <numeric>
#include <ranges>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "engine/device_weights.hpp"
#include "jit/embedded.hpp"
#include "kv_cache/layout.hpp"
#include "ops/matrix/product.hpp"
#include "ops/rotary/rotary.hpp"
#include "runtime/compiler_state.hpp"

namespace kjit::models {
namespace {

constexpr DType dtype = DType::bf16;

}  // namespace

template <class Spec>
ComposedPlan::Shared<Spec> ComposedPlan::want(Spec spec) {
  if constexpr (requires { spec.batch_invariant; }) spec.batch_invariant = batch_invariant_;
  Wanted& wanted = wanted_[to_json(spec)];
  if (!wanted.compile) {
    const Shared<Spec> shared{std::make_shared<std::optional<Op<Spec>>>()};
    wanted = {shared,
              [shared, spec](const Compiler& compiler) { *shared.op = Op<Spec>::compile(compiler, spec); }};
  }
  return std::any_cast<Shared<Spec>>(wanted.op);
}

ComposedPlan::ComposedPlan(const ModelConfig& config, Arch arch, DType cache_dtype, int max_context,
                           const Options& options)
    : widest{config.hidden},
      config_{config},
      arch_{arch},
      hidden_{config.hidden},
      cache_dtype_{cache_dtype},
      batch_invariant_{options.batch_invariant},
      shares_keys_{options.shares_keys},
      reaches_{config.reaches(max_context)} {
  const std::span taps = options.taps;
  const auto tap_after = [&](int layer) {
    if (const auto tap = std::ranges::find(taps, layer); tap != taps.end()) {
      add_term();
      calls.push_back({Tap{static_cast<int>(tap - taps.begin())}, nullptr, hidden_state, hidden_state});
    }
  };
  tap_after(-1);
  for (int i = 0; i < std::ssize(config.layers); ++i) {
    for (const Step& step : config.layers[i]) lower(config.layers[i], step);
    tap_after(i);
  }
  if (config.head.norm.weight) normalize(config.head.norm, hidden_state);
  if (config.head.weight) head = product_of(config.head.weight, {.output_dtype = DType::f32});
  if (!config.lookup.table) return;
  embed = want(EmbeddingSpec{
      .vocabulary = config.lookup.table->rows(), .hidden = hidden_, .scale = config.lookup.scale});
  want(SampleSpec{DType::f32, config.vocabulary});  // for the sampler, so that a bundle has it
}

void ComposedPlan::lower(const Layer& layer, const Step& step) {
  int from = live_.at(step.input);
  const int side = live_.at(step.side.value_or(step.input));
  const auto is_read = [&](Value value) {
    return std::any_of(&step + 1, layer.data() + layer.size(),
                       [&](const Step& later) { return later.reads(value); });
  };
  if (step.adds() || (from == hidden_state && step.as<Norm>() == nullptr)) add_term();
  std::visit(
      [&]<class Kind>(const Kind& op) {
        if constexpr (std::same_as<Kind, Norm>) {
          const Step* reader = reader_of(layer, step.output);
          if (step.side) from = live_[step.input] = sum(from, side);
          if (step.adds()) term_ = {from, op};
          if (!step.adds())
            live_[step.output] =
                normalize(op, from, &step, reader != nullptr ? reader->as<Projection>() : nullptr);
        } else {
          const int to = free_buffer();
          calls.push_back({lower(op, adds_itself(step)), &step, from, to, side});
          if (!step.adds()) live_[step.output] = to;
          if (step.adds() && !adds_itself(step)) term_ = {to};
        }
      },
      step.op);
  std::erase_if(live_, [&](const auto& each) { return each.second != hidden_state && !is_read(each.first); });
}

int ComposedPlan::free_buffer() {
  int buffer = 0;
  while ((term_ && term_->buffer == buffer) || std::ranges::count(live_ | std::views::values, buffer) > 0)
    ++buffer;
  buffers = std::max(buffers, buffer + 1);
  return buffer;
}

int ComposedPlan::sum(int from, int side) {
  const int to = free_buffer();
  calls.push_back({Sum{want(RowwiseSpec{dtype, hidden_, {{"x", dtype}, {"side", dtype}}, {}, "x + side"})},
                   nullptr, from, to, side});
  return to;
}

void ComposedPlan::add_term() {
  if (term_) normalize(config_.head.norm, hidden_state);  // whose y is not read
}

int ComposedPlan::normalize(const Norm& norm, int from, const Step* step, const Projection* reader) {
  const int to = free_buffer();
  const std::optional<Term> term = from == hidden_state ? std::exchange(term_, {}) : std::nullopt;
  RmsNormSpec spec{dtype,
                   static_cast<int>(norm.weight->shape[0]),
                   norm.epsilon,
                   norm.kind,
                   term.has_value(),
                   {},
                   term && term->post.weight};
  spec.scaled_sum = term && term->post.rescale;
  if (const Packing* packing = reader != nullptr && reader->slabs.size() == 1 && reader->slabs[0]->packing
                                   ? &*reader->slabs[0]->packing
                                   : nullptr;
      packing != nullptr && activation_for(*packing, arch_) == Activation::fp8 && !packing->inputs->scale) {
    spec.fp8 = true;
    spec.group_size = packing->format.group_size;
  }
  calls.push_back(
      {Normalize{norm, term ? term->post : Norm{}, want(spec)}, step, term ? term->buffer : from, to});
  return to;
}

ComposedPlan::Product ComposedPlan::product_of(const Weight& weight, LinearSpec epilogue) {
  if (!weight->packing) {
    epilogue.in_features = static_cast<int>(weight->shape[1]);
    epilogue.out_features = ops::is_gated(epilogue) ? weight->rows() / 2 : padded_rows(weight->rows());
    epilogue.bf12 = weight->bf12;
    return {weight, want(epilogue)};
  }
  QuantLinearSpec spec = packed_shape_of(*weight).spec();
  spec.activation = activation_for(*weight->packing, arch_);
  spec.reordered = !weight->packing->order.empty();
  spec.tuning.stages = 9;  // more than usual, so that the small kernels that follow are launched sooner
  spec.bias = epilogue.bias;
  spec.residual = epilogue.residual;
  spec.swiglu = epilogue.swiglu;
  spec.geglu = epilogue.geglu;
  spec.epilogue = epilogue.epilogue;
  spec.output_dtype = epilogue.output_dtype;
  if (weight->packing->inputs && spec.activation == Activation::floating) unrounded = weight->parts[0].name;
  return {weight, {}, want(spec)};
}

ComposedPlan::Project ComposedPlan::lower(const Projection& step, bool adds,
                                          std::optional<DType> output_dtype) {
  const bool gates_itself = step.applies_gate();
  LinearSpec epilogue{.bias = step.bias != nullptr, .residual = adds, .output_dtype = output_dtype};
  set_activation(epilogue, gates_itself ? step.gate : Gate{}, step.change);
  Project call{step};
  int rows = 0;
  for (const Weight& slab : step.slabs) {
    if (rows % 8 != 0)
      fail("{} differs in format from the rows before it, so those must be a multiple of 8; got {}",
           quote(slab->parts[0].name), rows);
    rows += slab->rows();
    call.products.push_back(product_of(slab, epilogue));
  }
  if (step.gate && !gates_itself)
    call.gate =
        want(RowwiseSpec{dtype, step.outputs, {{"gate", dtype}, {"up", dtype}}, {}, step.gate.snippet});
  widest = std::max(widest, padded_rows(step.outputs));
  if (call.gate) widest_ungated = std::max(widest_ungated, rows);
  return call;
}

ComposedPlan::Attend ComposedPlan::lower(const Attention& step, bool /*adds*/) {
  const auto cached =
      step.cache_format.dtype(cache_dtype_) == dtype ? std::nullopt : std::optional{cache_dtype_};
  const bool row_scales = step.cache_format.has_row_scales(cache_dtype_);
  const auto attention = [&]<class Spec>(Spec spec, bool widened = false, bool with_sinks = true) {
    spec.sinks = with_sinks && step.sinks;
    spec.page_size = page_tokens;
    spec.scale = step.scale;
    spec.window = step.window;
    spec.cache_dtype = widened ? std::nullopt : cached;
    spec.row_scales = !widened && row_scales;
    spec.first_key = step.first_key;
    spec.score = step.score.snippet;
    return want(spec);
  };
  Attend call{step};
  const auto prefill = [&](bool causal, bool widened = false, bool with_sinks = true) {
    return attention(PrefillAttentionSpec{.query_heads = step.query_heads,
                                          .kv_heads = step.kv_heads,
                                          .head_dim = step.head_dim,
                                          .causal = causal},
                     widened, with_sinks);
  };
  if (step.sight != Sight::none) call.many = prefill(step.sight == Sight::causal);
  if (call.many && cached && !batch_invariant_) call.widened = prefill(step.sight == Sight::causal, true);
  if (shares_keys_ && step.sees_all_before()) {
    call.shared = prefill(false, false, false);  // a token's own keys count the sinks
    call.merge = want(MergeAttentionSpec{dtype, step.query_heads, step.head_dim});
  }
  if (call.many && !batch_invariant_)
    call.one = attention(DecodeAttentionSpec{dtype, step.query_heads, step.kv_heads, step.head_dim});
  const bool head_norms = step.query_norm.weight && !step.joint_norms;
  for (const Reach reach : reaches_) {
    const std::vector<double>& frequencies = step.rotation.frequencies_at(reach);
    call.rotate_and_cache[reach] =
        want(QkvPostprocessSpec{.query_heads = std::max(step.query_heads, 1),
                                .kv_heads = step.lender ? 1 : step.kv_heads,
                                .head_dim = step.head_dim,
                                .rotary_dim = 2 * static_cast<int>(frequencies.size()),
                                .epsilon = step.query_norm.epsilon,
                                .normalize_query = head_norms,
                                .normalize_key = head_norms && !step.lender,
                                .normalize_value = step.normalizes_values,
                                .weight = step.query_norm.kind,
                                .frequencies = frequencies,
                                .scale = step.rotation.scale,
                                .write_cache = !step.lender,
                                .cache_dtype = step.lender ? std::nullopt : cached,
                                .row_scales = row_scales && !step.lender,
                                .query_growth = step.rotation.query_growth,
                                .growth_period = step.rotation.growth_period});
  }
  if (step.gated)
    call.gate = want(GatedNormSpec{
        .heads = step.query_heads, .head_dim = step.head_dim, .normalize = false, .sigmoid = true});
  return call;
}

ComposedPlan::AttendToLatents ComposedPlan::lower(const Mla& step, bool /*adds*/) {
  ops::require_multiple("qk_nope_head_dim", step.plain_dim, 32);
  ops::require_multiple("v_head_dim", step.value_dim, 32);
  if (step.score) fail("latent attention takes no change to its scores");
  AttendToLatents call{step};
  if (step.sight != Sight::none)
    call.attend = want(LatentAttentionSpec{.heads = step.query_heads,
                                           .latent_dim = step.latent_dim(),
                                           .rotary_dim = step.rotary_dim,
                                           .page_size = page_tokens,
                                           .scale = step.scale,
                                           .first_key = step.first_key});
  if (step.query) {
    ops::require_multiple("q_lora_rank", step.query->inputs, 8);
    call.normalize_query = want(RmsNormSpec{dtype, step.query->inputs, step.query_norm.epsilon});
    call.query.emplace(lower(*step.query, false));
  }
  if (step.expansion->packing && step.expansion->packing->inputs) unrounded = step.expansion->parts[0].name;
  widest = std::max(widest, step.outputs());
  return call;
}

ComposedPlan::Mix ComposedPlan::lower(const Moe& step, bool /*adds*/) {
  ExpertsSpec experts{dtype, step.down->stack, step.routing.top_k, step.inputs(), step.width};
  experts.bias = step.down_bias != nullptr;
  experts.gated = static_cast<bool>(step.gate);
  set_activation(experts, step.gate, step.change);
  if (const std::optional<Packing>& packing = step.down->packing) {
    const WeightFormat format = packed_shape_of(*step.down).format;
    ops::set_type(experts, ops::type_of(format));
    experts.sparsity = format.sparsity;
    experts.group_size = format.group_size;
    experts.activation = activation_for(*packing, arch_);
    experts.zero_points = format.zero_points;
    experts.scale_dtype = format.scale_dtype;
    if (packing->inputs && experts.activation == Activation::floating)
      unrounded = step.gate_up->parts[0].name;
  }
  Mix call{step, lower(step.router, false, DType::f32), want(step.routing), want(experts)};
  if (step.shared) {
    call.shared.push_back(lower(step.shared->expand, false));
    call.shared.push_back(lower(step.shared->contract, false));
  }
  return call;
}

ComposedPlan::Collect ComposedPlan::lower(const Gather& step, bool /*adds*/) {
  for (const Gather::Part& part : step.parts) ops::require_multiple("hidden_size", part.width, 8);
  widest = std::max(widest, step.outputs());
  return {};
}

ComposedPlan::Recur ComposedPlan::lower(const DeltaNet& step, bool /*adds*/) {
  return {step, want(CausalConvSpec{dtype, step.channels(), step.conv_width}),
          want(DeltaRuleSpec{dtype, step.key_heads, step.value_heads, step.key_dim, step.value_dim}),
          want(GatedNormSpec{dtype, step.value_heads, step.value_dim, step.output_norm.epsilon})};
}

ComposedPlan::Scan ComposedPlan::lower(const Mamba& step, bool /*adds*/) {
  return {step,
          want(CausalConvSpec{
              .channels = step.channels(), .width = step.conv_width, .bias = step.conv_bias != nullptr}),
          want(Mamba2Spec{dtype, step.heads, step.groups, step.head_dim, step.state_dim}),
          want(GatedNormSpec{.heads = step.groups,
                             .head_dim = step.outputs() / step.groups,
                             .epsilon = step.output_norm.epsilon,
                             .gate_first = true})};
}

ComposedPlan::GateByToken ComposedPlan::lower(const TokenGate& step, bool /*adds*/) {
  const auto look_up = [&](const Lookup& lookup) {
    return want(EmbeddingSpec{.vocabulary = lookup.table->rows(),
                              .hidden = static_cast<int>(lookup.table->shape[1]),
                              .scale = lookup.scale});
  };
  const std::string body = fmt::format(
      "const float up = (projected * rsqrtf(row_mean(projected * projected) + {:a}f) * weight + own) * "
      "0.70710678f;\nreturn {};",
      static_cast<float>(step.norm.epsilon), step.gate.snippet);
  const TensorTypes inputs{{"gate", dtype}, {"projected", dtype}, {"weight", dtype}, {"own", dtype}};
  return {step, look_up(step.embedding), lower(step.projection, false), look_up(step.own),
          want(RowwiseSpec{dtype, step.outputs(), inputs, {}, body})};
}

void ComposedPlan::compile(const Compiler& compiler) {
  std::vector<const Wanted*> all;
  all.reserve(wanted_.size());
  for (const auto& [spec, wanted] : wanted_) all.push_back(&wanted);
  parallel_for(all.size(), [&](std::size_t i) { all[i]->compile(compiler); });
  const auto add = [&](const Program& program, std::initializer_list<std::string_view> names) {
    const Module module = compiler.compile(program);
    if (!state_of(compiler).context) return;
    for (const std::string_view name : names) kernels.emplace(name, module.kernel(name));
  };
  add(tokens_program(), {"take_drawn", "count_from", "copy_chunks", "gather_rows"});
  if (const auto latents = config_.ops_of<Mla>(); !latents.empty())
    add(latent_program(*latents[0]), {"prepare_latents", "absorb_queries", "expand_outputs"});
  if (has_joint_norms(config_)) add(joint_norm_program(), {"sum_joint_squares", "apply_joint_norm"});
  if (cache_dtype_ != dtype) add(widen_program(), {"widen_pages"});
  if (config_.head.cap) add(logits_program(config_), {"cap_logits"});
}

std::vector<std::string> ComposedPlan::specs() const {
  std::vector<std::string> all;
  all.reserve(wanted_.size());
  for (const auto& [spec, wanted] : wanted_) all.push_back(spec);
  return all;
}

Activation activation_for(const Packing& packing, Arch arch) {
  const auto& [format, order, inputs, on_load] = packing;
  if (!inputs || inputs->asymmetric || !order.empty() || inputs->group_size != format.group_size)
    return Activation::floating;
  if (inputs->dtype == DType::e4m3)
    return ops::type_of(format) == ops::WeightType::e4m3 && arch >= Arch::sm_89 ? Activation::fp8
                                                                                : Activation::floating;
  return is_integer(ops::type_of(format)) && !format.zero_points &&
                 ops::scales_of(format) == ops::ScaleKind::row
             ? Activation::int8
             : Activation::floating;
}

Program tokens_program() { return jit::embedded_program("kjit/models/tokens.cuh"); }

Program widen_program() { return jit::embedded_program("kjit/models/widen.cuh"); }

bool has_joint_norms(const ModelConfig& config) {
  return std::ranges::any_of(config.ops_of<Attention>(), &Attention::joint_norms);
}

Program joint_norm_program() { return jit::embedded_program("kjit/models/joint_norm.cuh"); }

Program latent_program(const Mla& step) {
  Config config;
  ops::Rotary{RopeSpec{.head_dim = step.rotary_dim,
                       .rotary_dim = step.rotary_dim,
                       .pairing_dim = step.rotary_dim,
                       .interleaved = step.interleaved,
                       .frequencies = step.rotation.frequencies,
                       .scale = step.rotation.scale}}
      .configure(config);
  return jit::embedded_program("kjit/models/latent.cuh",
                               config.set("Element", dtype)
                                   .set("heads", step.query_heads)
                                   .set("latent_dim", step.latent_dim())
                                   .set("plain_dim", step.plain_dim)
                                   .set("value_dim", step.value_dim)
                                   .set("epsilon", static_cast<float>(step.latent_norm.epsilon)));
}

Program logits_program(const ModelConfig& config) {
  Config spec =
      Config{}.set("vocabulary", config.vocabulary).set("row_pitch", padded_rows(config.vocabulary));
  return jit::embedded_program("kjit/models/logits.cuh", config.head.cap.add_to(spec));
}

}  // namespace kjit::models
