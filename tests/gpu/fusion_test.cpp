// qkv_postprocess against rms_norm and then rope, bit for bit.

#include "ops/rotary/qkv_postprocess.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

struct Fusion : Gpu {
  /// The fused op is given `positions` and `start`; the composed ones count from 3.
  void compare(const QkvPostprocessSpec& given, std::int64_t tokens, const ConstTensorView& positions = {},
               std::int64_t start = 3) {
    const auto fused = QkvPostprocess::compile(compiler, given);
    const QkvPostprocessSpec& spec = fused.spec();
    INFO(ops::spec_to_json(spec).dump(), " at ", tokens, " tokens");
    const ops::PackedRow row{spec};
    const auto packed = random(spec.dtype, {tokens, row.width});
    const auto query_weight = random(spec.dtype, {spec.head_dim}, ops::norm_weight);
    const auto key_weight = random(spec.dtype, {spec.head_dim}, ops::norm_weight);
    const auto query = output(spec.dtype, {tokens, spec.query_heads, spec.head_dim});
    const auto key = output(spec.dtype, {tokens, spec.kv_heads, spec.head_dim});
    const auto value = output(spec.dtype, {tokens, spec.kv_heads, *spec.value_head_dim});
    fused.execute(stream, {packed, query_weight, key_weight, query, key, value, positions, start});

    CHECK(same_bits(query, composed(spec, packed.slice(1, 0, row.key).reshape(query.shape), query_weight)));
    CHECK(same_bits(key, composed(spec, packed.slice(1, row.key, row.value).reshape(key.shape), key_weight)));
    CHECK(same_bits(value, composed(spec, packed.slice(1, row.value, row.width).reshape(value.shape), {})));
  }

  /// Values, which have no weight, do not turn.
  DeviceTensor composed(const QkvPostprocessSpec& spec, const ConstTensorView& x,
                        const ConstTensorView& weight) {
    auto y = output(spec.dtype, x.shape);
    const auto dim = static_cast<int>(x.shape[2]);
    RmsNorm::compile(compiler, {spec.dtype, dim, spec.epsilon, weight ? spec.weight : NormWeight::none})
        .execute(stream, {x, weight, y});
    if (!weight) return y;
    Rope::compile(compiler, {spec.dtype, static_cast<int>(x.shape[1]), dim, spec.rotary_dim, spec.pairing_dim,
                             spec.theta, spec.interleaved})
        .execute(stream, {.x = y, .y = y, .start_position = 3});
    return y;
  }
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Fusion, "fused equals composed at the smallest size with positions or a start") {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    const QkvPostprocessSpec spec{
        .dtype = dtype, .query_heads = 2, .kv_heads = 1, .head_dim = 8, .rotary_dim = 6, .pairing_dim = 8};
    compare(spec, 2);
    compare(spec, 2, upload(DType::i32, {2}, {4, 5}), -1);
    compare(spec, 2, upload(DType::i64, {2}, {4, 5}), -1);
  }
}

TEST_CASE_FIXTURE(Fusion, "fused equals composed at real sizes") {
  for (const int tokens : {1, 64, 8192}) compare({.query_heads = 32, .kv_heads = 8, .head_dim = 128}, tokens);
  compare({.dtype = DType::f16, .query_heads = 14, .kv_heads = 2, .head_dim = 64, .interleaved = true}, 777);
  compare(
      {.query_heads = 8, .kv_heads = 2, .head_dim = 256, .rotary_dim = 64, .weight = NormWeight::one_plus},
      520);
  compare({.dtype = DType::f32,
           .query_heads = 4,
           .kv_heads = 4,
           .head_dim = 256,
           .rotary_dim = 64,
           .pairing_dim = 256},
          33);
  compare({.dtype = DType::f32, .query_heads = 6, .kv_heads = 3, .head_dim = 192, .value_head_dim = 80}, 100);
  compare({.query_heads = 5, .kv_heads = 5, .head_dim = 100, .rotary_dim = 36, .tuning = {8, 1}}, 9);
}

TEST_SUITE_END();

}  // namespace kjit::test
