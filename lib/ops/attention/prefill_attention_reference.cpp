#include "ops/attention/cache_reference.hpp"
#include "ops/attention/prefill_attention.hpp"
#include "ops/matrix/dot.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<PrefillAttentionSpec>;

device::Range seen_from(const Self::Spec& spec, std::int64_t position, std::int64_t length) {
  const std::int64_t reach = spec.window > 0 ? spec.window : max_keys;
  return {static_cast<int>(std::max<std::int64_t>(position - reach + 1,
                                                  std::clamp<std::int64_t>(position, 0, spec.first_key))),
          static_cast<int>(std::min(position + (spec.causal ? 1 : reach), length))};
}

}  // namespace

std::vector<Sample<PrefillAttentionSpec>> Self::samples() {
  using enum DType;
  const auto sizes = [](int tokens, int cached, int batch = 0) {
    return Sizes{{"tokens", tokens}, {"cached", cached}, {"batch", batch}};
  };
  return {{{.query_heads = 8, .kv_heads = 2, .head_dim = 256}, sizes(130, 0)},
          {{f16, 6, 3, 72}, sizes(33, 200)},
          {{bf16, 48, 8, 128}, sizes(131, 140)},
          {{.query_heads = 3, .kv_heads = 3, .head_dim = 192, .value_dim = 128}, sizes(150, 20)},
          {{bf16, 3, 3, 8, 0.5}, sizes(1, 64)},
          {{.query_heads = 8, .kv_heads = 2, .head_dim = 128, .page_size = 16, .first_key = 21},
           sizes(70, 900, 4)},
          {{.dtype = f16,
            .query_heads = 7,
            .kv_heads = 1,
            .head_dim = 72,
            .page_size = 2,
            .window = 150,
            .soft_cap = 3,
            .cache_dtype = e4m3,
            .causal = false},
           sizes(200, 300, 4)},
          {{.query_heads = 8, .kv_heads = 2, .head_dim = 128, .cache_dtype = e4m3, .row_scales = true},
           sizes(70, 300)},
          {{.query_heads = 8,
            .kv_heads = 2,
            .head_dim = 128,
            .sinks = true,
            .inputs = {{"document", i32}, {"slope", f32}},
            .score = "score - slope[head] * (query - key)",
            .mask = "document[query] == document[key]"},
           sizes(300, 400)}};
}

/// For a check, a batch goes from a prompt of `tokens` to a single token after `cached` keys, and has an
/// empty sequence and tokens of none.
Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const bool batched = batch_of(sizes) > 0 || spec.page_size > 0;
  const std::int64_t batch = std::max<std::int64_t>(batch_of(sizes), 1);
  const Numbers tokens = lengths_for(batch, sizes.at("tokens"), with_options, with_options);
  const Numbers cached = lengths_for(batch, sizes.at("cached"), with_options, false);
  const Numbers offsets = offsets_for(tokens);
  const Dims heads{offsets.back() + (batched && with_options ? 3 : 0), spec.query_heads, spec.head_dim};
  Problem problem{.operands = {{"query", spec.dtype, heads, activation},
                               {"output", spec.dtype, {heads[0], heads[1], value_dim_of(spec)}}},
                  .aligned_only = true};
  problem.work.bytes = bytes_of(problem.operands);
  if (with_options) problem.operands.push_back({"lse", DType::f32, {heads[0], spec.query_heads}});

  std::vector<device::Range> attended;
  for (std::int64_t i = 0; i < batch; ++i) {
    const std::int64_t first = cached[batch - 1 - i];
    const auto length = static_cast<int>(first + tokens[i]);
    attended.push_back({std::min(seen_from(spec, first, length).begin, length), length});
    for (std::int64_t position = first; position < length; ++position)
      problem.work.flops += 2.0 * seen_from(spec, position, length).size() * spec.query_heads *
                            (spec.head_dim + value_dim_of(spec));
  }
  add_cache(problem, AttentionFields::of(spec), attended, sizes.at("cached") + sizes.at("tokens"),
            with_options);
  if (batched) {
    problem.operands.push_back(
        {"offsets", batch % 2 == 0 ? DType::i32 : DType::i64, {batch + 1}, listed(offsets)});
    return problem;
  }
  std::erase_if(problem.operands, [](const Operand& operand) { return operand.name == "lengths"; });
  for (Operand& operand : problem.operands) {
    if (operand.name.ends_with("_cache") || operand.name == "row_scales")
      operand.shape = {spec.kv_heads, operand.shape[2], operand.shape[3]};
  }
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  AttentionFields fields = AttentionFields::of(spec);
  fields.rounds_rows = spec.row_scales;
  const std::size_t count = inputs.at("query").size() / spec.query_heads / spec.head_dim;
  const std::vector<double> offsets =
      inputs.contains("offsets") ? inputs.at("offsets") : std::vector{0.0, static_cast<double>(count)};
  std::vector<AttendingToken> tokens;
  for (std::size_t sequence = 0; sequence + 1 < offsets.size(); ++sequence) {
    const int length = CachedHead{fields, inputs, sequence, 0}.length();
    const auto end = static_cast<int>(offsets[sequence + 1]);
    for (auto token = static_cast<int>(offsets[sequence]); token < end; ++token) {
      const int position = length - (end - token);
      tokens.push_back({static_cast<std::size_t>(token), static_cast<int>(sequence), position,
                        seen_from(spec, position, length),
                        half_ulp(spec.dtype, 1) + tensor_core_roundings(length) * f32_roundoff,
                        half_ulp(spec.dtype, 0)});
    }
  }
  return attend_tokens(fields, inputs, tokens);
}

}  // namespace kjit::ops
