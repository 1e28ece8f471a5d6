#include "ops/norm/rms_norm.hpp"
#include "ops/rotary/qkv_postprocess.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

using Samples = std::vector<ops::Sample<Json>>;

DType any_dtype(Random& random) { return random.one_of({DType::bf16, DType::f16, DType::f32}); }
NormWeight any_weight(Random& random) {
  return random.one_of({NormWeight::plain, NormWeight::one_plus, NormWeight::none});
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "every sample matches its float64 reference") {
  for (const registry::OpType* type : registry::op_types()) check_parity(type->samples());
}

TEST_CASE_FIXTURE(Gpu, "every sample's sm_80 code matches too") {
  use_sm_80();
  for (const registry::OpType* type : registry::op_types()) check_parity(type->samples());
}

TEST_CASE_FIXTURE(Gpu, "every possible candidate tuning matches the reference") {
  for (const registry::OpType* type : registry::op_types()) {
    const auto first = type->samples().at(0);
    Samples samples;
    for (const Json& tuning : type->candidates()) {
      try {
        samples.push_back(
            {registry::AnySpec{first.spec}.with_tuning(tuning).plan(compiler.arch()), type->check_sizes});
      } catch (const InvalidArgument& impossible) {
        CHECK_CONTAINS(impossible.what(), "tuning.");
      }
    }
    CHECK(samples.size() >= 2);
    check_parity(samples);
  }
}

TEST_CASE_FIXTURE(Gpu, "random norm and QKV specs match the reference") {
  Random random{2};
  Samples samples;
  for (int trial = 0; trial < 24; ++trial) {
    const RmsNormSpec norm{.dtype = any_dtype(random),
                           .hidden = random.between(1, 1 << random.between(3, 14)),
                           .weight = any_weight(random),
                           .residual = random.coin()};
    samples.push_back({ops::spec_to_json(norm), {{"rows", random.between(1, 40)}}});

    const int step = random.one_of({1, 8, 32});
    const int dim = step * random.between(1, 320 / step);
    const int pairs = random.between(0, dim / 2);
    const QkvPostprocessSpec qkv{.dtype = any_dtype(random),
                                 .query_heads = random.between(1, 20),
                                 .kv_heads = random.between(1, 9),
                                 .head_dim = dim,
                                 .value_head_dim = random.coin() ? dim : random.between(1, 300),
                                 .rotary_dim = 2 * random.between(0, pairs),
                                 .pairing_dim = 2 * pairs,
                                 .normalize_query = random.coin(),
                                 .normalize_key = random.coin(),
                                 .normalize_value = random.coin(),
                                 .weight = any_weight(random),
                                 .interleaved = random.coin()};
    samples.push_back({ops::spec_to_json(qkv), {{"tokens", random.between(1, 20)}}});
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "sizes of zero do nothing") {
  for (const registry::OpType* type : registry::op_types()) {
    ops::Sizes sizes = type->check_sizes;
    for (auto& size : sizes) size.second = 0;
    check_parity({{type->samples().at(0).spec, sizes}});
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
