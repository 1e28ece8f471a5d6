#include "ops/attention/cache_reference.hpp"
#include "ops/attention/decode_attention.hpp"

namespace kjit::ops {
namespace {

using Self = Definition<DecodeAttentionSpec>;

device::Range attended_of(const Self::Spec& spec, int length) {
  const int least = std::clamp(length - 1, 0, spec.first_key);
  return {spec.window > 0 ? std::max(length - spec.window, least) : least, length};
}

}  // namespace

std::vector<Sample<DecodeAttentionSpec>> Self::samples() {
  using enum DType;
  const auto sizes = [](int batch, int keys) {
    return Sizes{{"batch", batch}, {"keys", keys}, {"ragged", 0}};
  };
  return {{{.query_heads = 32, .kv_heads = 8, .head_dim = 128}, sizes(1, 2048)},
          {{.dtype = f16, .query_heads = 28, .kv_heads = 4, .head_dim = 64, .page_size = 16, .first_key = 21},
           sizes(150, 300)},
          {{.query_heads = 32, .kv_heads = 1, .head_dim = 128, .page_size = 1, .window = 100}, sizes(4, 333)},
          {{.query_heads = 8, .kv_heads = 2, .head_dim = 256, .scale = 0.1, .soft_cap = 30}, sizes(3, 3000)},
          {{.query_heads = 16, .kv_heads = 2, .head_dim = 128, .page_size = 64, .cache_dtype = e4m3},
           sizes(7, 2500)},
          {{.query_heads = 8,
            .kv_heads = 2,
            .head_dim = 128,
            .page_size = 16,
            .cache_dtype = e4m3,
            .row_scales = true},
           sizes(5, 700)},
          {{.dtype = f16,
            .query_heads = 71,
            .kv_heads = 1,
            .head_dim = 72,
            .page_size = 4,
            .cache_dtype = e4m3,
            .batch_invariant = true},
           sizes(5, 900)},
          {{.dtype = f16, .query_heads = 3, .kv_heads = 3, .head_dim = 8}, sizes(2, 17)},
          {{.query_heads = 8,
            .kv_heads = 2,
            .head_dim = 128,
            .page_size = 16,
            .sinks = true,
            .inputs = {{"document", i32}, {"slope", f32}},
            .score = "score - slope[head] * (query - key)",
            .mask = "document[query] == document[key]"},
           sizes(4, 900)}};
}

Problem Self::problem(const Spec& spec, const Sizes& sizes, bool with_options) {
  const std::int64_t batch = sizes.at("batch");
  const Dims heads{batch, spec.query_heads, spec.head_dim};
  // Every other head has scores so far apart that a few keys take all the weight.
  const auto query = [dim = spec.head_dim](std::int64_t index, double noise) {
    return index / dim % 2 == 0 ? 8 * noise : noise;
  };
  Problem problem{.operands = {{"query", spec.dtype, heads, query}, {"output", spec.dtype, heads}},
                  .aligned_only = true};
  if (with_options) problem.operands.push_back({"lse", DType::f32, {batch, spec.query_heads}});

  std::vector<device::Range> attended;
  for (const std::int64_t length :
       lengths_for(batch, sizes.at("keys"), with_options || sizes.at("ragged") != 0, with_options)) {
    attended.push_back(attended_of(spec, static_cast<int>(length)));
    problem.work.flops += 4.0 * attended.back().size() * spec.query_heads * spec.head_dim;
  }
  add_cache(problem, AttentionFields::of(spec), attended, sizes.at("keys"), with_options);
  return problem;
}

Outputs Self::reference(const Spec& spec, const Inputs& inputs) {
  const AttentionFields fields = AttentionFields::of(spec);
  std::vector<AttendingToken> tokens;
  for (std::size_t i = 0; i < inputs.at("query").size() / spec.query_heads / spec.head_dim; ++i) {
    const device::Range keys = attended_of(spec, CachedHead{fields, inputs, i, 0}.length());
    // Weights have 16 bits, and tensor cores cut off up to two roundings' worth twice for every 16 keys. With
    // FP8 they are in f16, whose range ends.
    tokens.push_back({i, static_cast<int>(i), keys.end - 1, keys, 0x1p-16 + keys.size() / 4.0 * f32_roundoff,
                      fields.cached == DType::e4m3 ? 0x1p-37 : 0});
  }
  return attend_tokens(fields, inputs, tokens);
}

}  // namespace kjit::ops
