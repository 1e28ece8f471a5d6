#include "models/model_ops.hpp"

#include "core/parallel.hpp"
#include "models/weights.hpp"

namespace kjit::models {
namespace {

/// Calls `visit(member of ModelOps, spec)` for each op that the model has.
void for_each_op(const ModelConfig& config, const auto& visit) {
  const auto add = [&]<class Spec>(std::optional<Op<Spec>> ModelOps::*op,
                                   const std::type_identity_t<Spec>& spec) { visit(op, spec); };
  constexpr DType dtype = DType::bf16;
  const int hidden = config.hidden;
  const auto from_hidden = [&](int outputs, bool bias) {
    return LinearSpec{dtype, hidden, padded_rows(outputs), bias};
  };
  const auto onto_hidden = [&](int inputs, bool bias) {
    return LinearSpec{.in_features = inputs, .out_features = hidden, .bias = bias, .residual = true};
  };

  add(&ModelOps::embed, {dtype, config.vocabulary, hidden});
  add(&ModelOps::norm, {dtype, hidden, config.epsilon, config.norm});
  add(&ModelOps::mlp_in,
      {.in_features = hidden, .out_features = config.intermediate, .bias = config.mlp_bias, .swiglu = true});
  add(&ModelOps::mlp_out, onto_hidden(config.intermediate, config.mlp_bias));
  add(&ModelOps::head,
      {.in_features = hidden, .out_features = padded_rows(config.vocabulary), .output_dtype = DType::f32});
  add(&ModelOps::sample, {DType::f32, config.vocabulary});

  if (const AttentionShape& shape = config.attention; config.has(Mixer::attention)) {
    add(&ModelOps::attention_in, from_hidden(shape.inputs(), shape.input_bias));
    add(&ModelOps::rotate_and_cache, {.query_heads = shape.query_heads,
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
    add(&ModelOps::attend_many, {dtype, shape.query_heads, shape.kv_heads, shape.head_dim});
    add(&ModelOps::attend_one, {dtype, shape.query_heads, shape.kv_heads, shape.head_dim});
    if (shape.gated)
      add(&ModelOps::attention_gate,
          {.heads = shape.query_heads, .head_dim = shape.head_dim, .normalize = false, .sigmoid = true});
    add(&ModelOps::attention_out, onto_hidden(shape.outputs(), shape.output_bias));
  }

  if (const DeltaShape& shape = config.delta; config.has(Mixer::delta)) {
    add(&ModelOps::delta_in, from_hidden(shape.inputs(), false));
    add(&ModelOps::convolve, {dtype, shape.channels(), shape.conv_width});
    add(&ModelOps::recur, {dtype, shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim});
    add(&ModelOps::delta_gate, {dtype, shape.value_heads, shape.value_dim, config.epsilon});
    add(&ModelOps::delta_out, onto_hidden(shape.outputs(), false));
  }
}

}  // namespace

std::vector<std::string> op_specs(const ModelConfig& config) {
  std::vector<std::string> specs;
  for_each_op(config, [&](auto /*op*/, const auto& spec) { specs.push_back(to_json(spec)); });
  return specs;
}

ModelOps::ModelOps(const Compiler& compiler, const ModelConfig& config) {
  std::vector<std::function<void()>> jobs;
  for_each_op(config, [&]<class Spec>(std::optional<Op<Spec>> ModelOps::*op, const Spec& spec) {
    jobs.emplace_back([this, op, &compiler, spec] { this->*op = Op<Spec>::compile(compiler, spec); });
  });
  parallel_for(jobs.size(), [&](std::size_t job) { jobs[job](); });
}

}  // namespace kjit::models
