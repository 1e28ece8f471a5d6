#include "models/model_ops.hpp"

#include "core/parallel.hpp"
#include "models/weights.hpp"

namespace kjit::models {

ModelOps::ModelOps(const Compiler& compiler, const ModelConfig& config) {
  constexpr DType dtype = DType::bf16;
  const int hidden = config.hidden;
  std::vector<std::function<void()>> jobs;
  const auto add = [&]<class Spec>(std::optional<Op<Spec>>& op, const std::type_identity_t<Spec>& spec) {
    jobs.emplace_back([&op, &compiler, spec] { op = Op<Spec>::compile(compiler, spec); });
  };
  const auto from_hidden = [&](int outputs, bool bias) {
    return LinearSpec{dtype, hidden, padded_rows(outputs), bias};
  };
  const auto onto_hidden = [&](int inputs, bool bias) {
    return LinearSpec{.in_features = inputs, .out_features = hidden, .bias = bias, .residual = true};
  };

  add(embed, {dtype, config.vocabulary, hidden});
  add(norm, {dtype, hidden, config.epsilon, config.norm});
  add(mlp_in,
      {.in_features = hidden, .out_features = config.intermediate, .bias = config.mlp_bias, .swiglu = true});
  add(mlp_out, onto_hidden(config.intermediate, config.mlp_bias));
  add(head,
      {.in_features = hidden, .out_features = padded_rows(config.vocabulary), .output_dtype = DType::f32});
  add(sample, {DType::f32, config.vocabulary});

  if (const AttentionShape& shape = config.attention; config.has(Mixer::attention)) {
    add(attention_in, from_hidden(shape.inputs(), shape.input_bias));
    add(rotate_and_cache, {.query_heads = shape.query_heads,
                           .kv_heads = shape.kv_heads,
                           .head_dim = shape.head_dim,
                           .rotary_dim = 2 * static_cast<int>(shape.frequencies.size()),
                           .epsilon = config.epsilon,
                           .normalize_query = shape.head_norms,
                           .normalize_key = shape.head_norms,
                           .normalize_value = false,
                           .weight = config.norm,
                           .frequencies = shape.frequencies,
                           .scale = shape.rotary_scale,
                           .write_cache = true});
    add(attend_many, {dtype, shape.query_heads, shape.kv_heads, shape.head_dim});
    add(attend_one, {dtype, shape.query_heads, shape.kv_heads, shape.head_dim});
    if (shape.gated)
      add(attention_gate,
          {.heads = shape.query_heads, .head_dim = shape.head_dim, .normalize = false, .sigmoid = true});
    add(attention_out, onto_hidden(shape.outputs(), shape.output_bias));
  }

  if (const DeltaShape& shape = config.delta; config.has(Mixer::delta)) {
    add(delta_in, from_hidden(shape.inputs(), false));
    add(convolve, {dtype, shape.channels(), shape.conv_width});
    add(recur, {dtype, shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim});
    add(delta_gate, {dtype, shape.value_heads, shape.value_dim, config.epsilon});
    add(delta_out, onto_hidden(shape.outputs(), false));
  }
  parallel_for(jobs.size(), [&](std::size_t job) { jobs[job](); });
}

}  // namespace kjit::models
