// The ops that serve a ragged batch, beyond their samples.

#include "ops/attention/prefill_attention.hpp"
#include "ops/recurrent/causal_conv.hpp"
#include "ops/recurrent/delta_rule.hpp"
#include "ops/recurrent/mamba2.hpp"
#include "support/gpu.hpp"

namespace kjit::test {
namespace {

using Samples = std::vector<ops::Sample<Json>>;

Samples random_attention(unsigned seed, int count) {
  Random random{seed};
  std::vector<Json> specs;
  for (int trial = 0; trial < count; ++trial) {
    const int kv_heads = random.between(1, 2);
    PrefillAttentionSpec spec{.dtype = random.one_of({DType::bf16, DType::f16}),
                              .query_heads = kv_heads * random.one_of({1, 2, 3, 4, 7, 8}),
                              .kv_heads = kv_heads,
                              .head_dim = trial % 11 == 1 ? 512 : random.one_of({8, 40, 64, 128, 136, 256}),
                              .scale = trial == 3 ? std::optional{0.0} : std::nullopt,
                              .page_size = random.one_of({0, 0, 1, 4, 8, 16, 16, 256}),
                              .window = random.one_of({0, 0, 1, 5, 200}),
                              .soft_cap = random.one_of({0.0, 0.0, 4.0}),
                              .cache_dtype = trial % 4 == 1 ? std::optional{DType::e4m3} : std::nullopt,
                              .batch_invariant = trial % 5 == 2,
                              .causal = trial % 3 != 2};
    spec.row_scales = spec.cache_dtype && spec.dtype == DType::bf16;
    specs.push_back(ops::spec_to_json(spec));
  }
  Samples samples;
  for (const auto& [tokens, cached, batch] :
       {std::tuple{150, 40, 0}, {140, 500, 4}, {3, 1200, 2}, {5, 60, 9}}) {
    for (const Json& spec : specs)
      samples.push_back({spec, {{"tokens", tokens}, {"cached", cached}, {"batch", batch}}});
  }
  return samples;
}

Samples recurrent_batches() {
  Samples samples;
  for (const auto& [tokens, batch] : {std::pair{1, 40}, {7, 3}, {40, 70}, {300, 6}, {70, 0}}) {
    const ops::Sizes sizes{{"tokens", tokens}, {"batch", batch}};
    for (const int width : {2, 8})
      samples.push_back({ops::spec_to_json(CausalConvSpec{.channels = 24, .width = width}), sizes});
    for (const bool invariant : {false, true}) {
      samples.push_back({ops::spec_to_json(DeltaRuleSpec{DType::bf16, 1, 3, 48, 16, {}, invariant}), sizes});
      samples.push_back({ops::spec_to_json(Mamba2Spec{DType::bf16, 6, 2, 32, 48, {}, invariant}), sizes});
    }
  }
  for (const int value_dim : {48, 128})
    samples.push_back({ops::spec_to_json(DeltaRuleSpec{DType::bf16, 16, 32, 32, value_dim}),
                       {{"tokens", 30}, {"batch", 13}}});
  return samples;
}

struct Batches : Gpu {
  /// Any numbers at all, among some that are in range.
  DeviceTensor wild(const Dims& shape, int most) {
    std::vector<double> values(shape.elements());
    for (double& value : values)
      value = dice.one_of({dice.between(0, most), dice.between(0, most), most, -1, INT32_MIN, INT32_MAX});
    return upload(DType::i32, shape, values);
  }

  /// The middle third of a tensor that is full of NaN.
  TensorView guarded(DType dtype, Dims shape) {
    const std::int64_t rows = shape[0];
    shape[0] *= 3;
    return guards.emplace_back(output(dtype, shape)).slice(0, rows, 2 * rows);
  }

  template <class Spec>
  void run_guarded(const Spec& spec, typename Spec::Args args) {
    const auto op = Op<Spec>::compile(compiler, spec);
    if constexpr (requires { args.workspace; })
      args.workspace = guarded(DType::u8, {op.workspace_bytes(args)});
    op.execute(stream, args);
    for (const DeviceTensor& tensor : guards) {
      const std::vector<std::byte> bytes = tensor.memory.to_host(stream);
      const auto untouched = [](std::byte byte) { return byte == std::byte{0xff}; };
      CHECK(std::all_of(bytes.begin(), bytes.begin() + std::ssize(bytes) / 3, untouched));
      CHECK(std::all_of(bytes.end() - std::ssize(bytes) / 3, bytes.end(), untouched));
    }
    guards.clear();
  }

  Random dice{1};
  std::vector<DeviceTensor> guards;
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "random batches of prefill attention match float64") {
  check_parity(random_attention(1, 24));
}

TEST_CASE_FIXTURE(Gpu, "batches of the recurrent ops match float64") { check_parity(recurrent_batches()); }

TEST_CASE_FIXTURE(Gpu, "the sm_80 code of batches matches too") {
  use_sm_80();
  check_parity(random_attention(2, 10));
  check_parity(recurrent_batches());
}

TEST_CASE_FIXTURE(Gpu, "prefill attention follows scores that lie far apart") {
  Samples samples;
  for (const double scale : {1.0, 30.0, 1e6}) {
    const DType dtype = scale == 1 ? DType::f16 : DType::bf16;
    const PrefillAttentionSpec spec{dtype, 2, 1, 64, scale, {}, 16};
    samples.push_back({ops::spec_to_json(spec), {{"tokens", 40}, {"cached", 900}, {"batch", 2}}});
  }
  check_parity(samples);
  use_sm_80();
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "attention lists the jobs of more sequences than its planner has threads") {
  const PrefillAttentionSpec spec{.query_heads = 2, .kv_heads = 1, .head_dim = 16, .page_size = 16};
  check_parity({{ops::spec_to_json(spec), {{"tokens", 3}, {"cached", 150}, {"batch", 1100}}}});
}

TEST_CASE_FIXTURE(Gpu, "attention needs no list for a batch of one that fills the chip") {
  const PrefillAttentionSpec spec{
      .query_heads = 64, .kv_heads = 64, .head_dim = 8, .page_size = 16, .window = 40};
  check_parity({{ops::spec_to_json(spec), {{"tokens", 894}, {"cached", 30}, {"batch", 1}}}});
}

TEST_CASE_FIXTURE(Batches,
                  "offsets, lengths, pages and slots out of range write nothing outside their tensors") {
  using enum DType;
  constexpr int tokens = 300;
  constexpr int batch = 50;
  const DeviceTensor heads = random(bf16, {tokens, 2, 16});
  const DeviceTensor cache = random(bf16, {9, 1, 16, 16});
  const DeviceTensor gates = random(bf16, {tokens, 2});
  const DeviceTensor floats = random(f32, {2});
  const DeviceTensor taps = random(bf16, {4, 32});
  for (int trial = 0; trial < 4; ++trial) {
    const DeviceTensor offsets = wild({batch + 1}, tokens);
    const DeviceTensor counts = wild({batch}, 700);
    const DeviceTensor slots = wild({batch}, 5);
    const DeviceTensor pages = wild({batch, 40}, 9);
    run_guarded(
        PrefillAttentionSpec{.query_heads = 2, .kv_heads = 1, .head_dim = 16, .page_size = 16},
        {heads, cache, cache, guarded(bf16, heads.shape), offsets, counts, pages, guarded(f32, gates.shape)});
    run_guarded(CausalConvSpec{.channels = 32}, {heads.reshape({tokens, 32}), taps, guarded(bf16, {5, 3, 32}),
                                                 guarded(bf16, {tokens, 32}), offsets, slots, counts});
    run_guarded(DeltaRuleSpec{bf16, 2, 2, 16, 16}, {heads,
                                                    heads,
                                                    heads,
                                                    gates,
                                                    gates,
                                                    floats,
                                                    floats,
                                                    guarded(f32, {5, 2, 16, 16}),
                                                    guarded(bf16, heads.shape),
                                                    {},
                                                    offsets,
                                                    slots,
                                                    counts});
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
