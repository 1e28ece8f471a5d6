#include "models/engines/composed_plan.hpp"

#include "core/parallel.hpp"
#include "jit/embedded.hpp"
#include "models/cache_layout.hpp"

namespace kjit::models {
namespace {

constexpr DType dtype = DType::bf16;

}  // namespace

template <class Spec>
ComposedPlan::Shared<Spec> ComposedPlan::want(const Spec& spec) {
  Wanted& wanted = wanted_[to_json(spec)];
  if (!wanted.compile) {
    const Shared<Spec> shared{std::make_shared<std::optional<Op<Spec>>>()};
    wanted = {shared,
              [shared, spec](const Compiler& compiler) { *shared.op = Op<Spec>::compile(compiler, spec); }};
  }
  return std::any_cast<Shared<Spec>>(wanted.op);
}

ComposedPlan::ComposedPlan(const ModelConfig& config, DType cache_dtype, int max_context)
    : widest{config.hidden},
      hidden_{config.hidden},
      cache_dtype_{cache_dtype},
      reaches_{config.reaches(max_context)} {
  embed =
      want(EmbeddingSpec{.vocabulary = config.vocabulary, .hidden = hidden_, .scale = config.lookup.scale});
  config.for_each_step([&](const auto& step) { lower(step); });
  lower(config.head.norm);
  head = want(LinearSpec{
      .in_features = hidden_, .out_features = padded_rows(config.vocabulary), .output_dtype = DType::f32});
  sample = want(SampleSpec{DType::f32, config.vocabulary});
}

void ComposedPlan::lower(const PostNorm& step) { post_weight_ = step.norm.weight; }

void ComposedPlan::lower(const Norm& step) {
  const bool post = post_weight_ != nullptr;
  calls.emplace_back(Normalize{step, std::exchange(post_weight_, {}),
                               want(RmsNormSpec{dtype, hidden_, step.epsilon, step.kind, post, {}, post})});
}

void ComposedPlan::lower(const Projection& step) {
  widest = std::max(widest, padded_rows(step.outputs));
  calls.emplace_back(Project{
      step,
      want(LinearSpec{.in_features = step.inputs,
                      .out_features = step.gate == Gate::none ? padded_rows(step.outputs) : step.outputs,
                      .bias = step.bias != nullptr,
                      .residual = step.residual,
                      .swiglu = step.gate == Gate::silu,
                      .geglu = step.gate == Gate::gelu_tanh})});
}

void ComposedPlan::lower(const Attention& step) {
  const auto cached = cache_dtype_ == dtype ? std::nullopt : std::optional{cache_dtype_};
  const auto attention = [&]<class Spec>(Spec spec) {
    spec.page_size = page_tokens;
    spec.scale = step.scale;
    spec.window = step.window;
    spec.cache_dtype = cached;
    return want(spec);
  };
  Attend call{step,
              {},
              attention(PrefillAttentionSpec{dtype, step.query_heads, step.kv_heads, step.head_dim}),
              attention(DecodeAttentionSpec{dtype, step.query_heads, step.kv_heads, step.head_dim})};
  const bool head_norms = step.query_norm.weight != nullptr;
  for (const Reach reach : reaches_) {
    const std::vector<double>& frequencies = step.rotation.frequencies_at(reach);
    call.rotate_and_cache[reach] =
        want(QkvPostprocessSpec{.query_heads = step.query_heads,
                                .kv_heads = step.kv_heads,
                                .head_dim = step.head_dim,
                                .rotary_dim = 2 * static_cast<int>(frequencies.size()),
                                .epsilon = step.query_norm.epsilon,
                                .normalize_query = head_norms,
                                .normalize_key = head_norms,
                                .normalize_value = false,
                                .weight = step.query_norm.kind,
                                .frequencies = frequencies,
                                .scale = step.rotation.scale,
                                .write_cache = true,
                                .cache_dtype = cached});
  }
  if (step.gated)
    call.gate = want(GatedNormSpec{
        .heads = step.query_heads, .head_dim = step.head_dim, .normalize = false, .sigmoid = true});
  calls.emplace_back(std::move(call));
}

void ComposedPlan::lower(const Delta& step) {
  calls.emplace_back(
      Recur{step, want(CausalConvSpec{dtype, step.channels(), step.conv_width}),
            want(DeltaRuleSpec{dtype, step.key_heads, step.value_heads, step.key_dim, step.value_dim}),
            want(GatedNormSpec{dtype, step.value_heads, step.value_dim, step.output_norm.epsilon})});
}

void ComposedPlan::compile(const Compiler& compiler) {
  std::vector<const Wanted*> all;
  for (const auto& [spec, wanted] : wanted_) all.push_back(&wanted);
  parallel_for(all.size(), [&](std::size_t i) { all[i]->compile(compiler); });
}

std::vector<std::string> ComposedPlan::specs() const {
  std::vector<std::string> all;
  for (const auto& [spec, wanted] : wanted_) all.push_back(spec);
  return all;
}

Program logits_program(const ModelConfig& config) {
  return jit::embedded_program("kjit/models/logits.cuh",
                               Config{}
                                   .set("vocabulary", config.vocabulary)
                                   .set("row_pitch", padded_rows(config.vocabulary))
                                   .set("soft_cap", static_cast<float>(config.head.soft_cap)));
}

}  // namespace kjit::models
