// The ops of a decoder, beyond their samples.

#include "ops/attention/prefill_attention.hpp"
#include "ops/recurrent/causal_conv.hpp"
#include "ops/recurrent/delta_rule.hpp"
#include "ops/tokens/sample.hpp"
#include "support/gpu.hpp"

namespace kjit::test {

using Samples = std::vector<ops::Sample<Json>>;

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "random prefill attention specs match float64") {
  Random random{1};
  Samples samples;
  for (int trial = 0; trial < 10; ++trial) {
    const int kv_heads = random.between(1, 3);
    const PrefillAttentionSpec spec{random.one_of({DType::bf16, DType::f16}), kv_heads * random.between(1, 4),
                                    kv_heads, 8 * random.between(1, 32)};
    for (const int tokens : {random.between(1, 20), random.between(62, 66), 200})
      samples.push_back(
          {ops::spec_to_json(spec), {{"tokens", tokens}, {"cached", random.one_of({0, 1, 63, 300})}}});
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "prefill attention matches float64 when a block takes many jobs") {
  Samples samples;
  for (const int tile_tokens : {64, 128}) {
    for (const int dim : {16, 128, 136}) {
      const PrefillAttentionSpec spec{DType::bf16, 96, 4, dim, {}, {tile_tokens}};
      if (tile_tokens == 64 || dim <= 128 || compiler.arch() == Arch::sm_90a)
        samples.push_back({ops::spec_to_json(spec), {{"tokens", 260}, {"cached", dim == 16 ? 700 : 5}}});
    }
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "the delta rule matches float64 by steps and by chunks") {
  Samples samples;
  for (const DeltaRuleSpec& spec : {DeltaRuleSpec{DType::bf16, 5, 5, 128, 128},
                                    {DType::bf16, 1, 5, 16, 16},
                                    {DType::bf16, 3, 6, 256, 48}}) {
    for (const int tokens : {1, 6, 7, 31, 32, 33, 64, 520})
      samples.push_back({ops::spec_to_json(spec), {{"tokens", tokens}}});
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "a convolution carries its state through any count of tokens") {
  Samples samples;
  for (const int width : {2, 4, 8}) {
    for (int tokens = 1; tokens < 19; ++tokens)
      samples.push_back(
          {ops::spec_to_json(CausalConvSpec{.channels = 24, .width = width}), {{"tokens", tokens}}});
  }
  check_parity(samples);
}

TEST_CASE_FIXTURE(Gpu, "draws follow the softmax of the tokens that are kept") {
  constexpr int rows = 40000;
  const std::vector<double> shares{0.1, 0.4, 0.05, 0.25, 0.2};
  std::vector<double> halved = shares;
  for (double& share : halved) share = std::log(share) / 2;
  const DeviceTensor row = upload(DType::f32, {1, 5}, halved);
  const TensorView logits{row.data, row.dtype, row.device, {rows, 5}, {0, 1}};
  const auto sample = Sampler::compile(compiler, {.vocabulary = 5});
  const DeviceTensor tokens = output(DType::i32, {rows});

  for (const auto& [top_k, top_p, least] :
       {std::tuple{0, 1.0, 0.05}, {4, 1.0, 0.1}, {0, 0.7, 0.2}, {3, 0.7, 0.25}, {9, 1e-9, 0.4}}) {
    sample.execute(stream, {logits, tokens, 0.5, top_k, top_p});
    const std::vector<double> drawn = values_of(tokens);
    double kept = 0;
    for (const double share : shares) kept += share >= least ? share : 0;
    for (int token = 0; token < 5; ++token) {
      const double share = shares[token] >= least ? shares[token] / kept : 0;
      CHECK(std::abs(std::ranges::count(drawn, token) - rows * share) <=
            4.5 * std::sqrt(rows * share * (1 - share)));
    }
  }
}

TEST_CASE_FIXTURE(Gpu, "top-k and top-p draws are the reference's, wherever the best tokens lie") {
  for (const auto& [vocabulary, rows, warps] :
       {std::tuple{1, 7, 8}, {33, 140, 2}, {9001, 70, 8}, {1 << 20, 7, 1}}) {
    const auto logit = [vocabulary = vocabulary](std::int64_t index, double noise) {
      const std::int64_t token = index % vocabulary;
      const std::array kinds{4 * noise,
                             noise + (token % 160 == 5 ? 8 : 0),  // few groups hold all of the best
                             -4 * std::log(token + 1.0),
                             token % 50 == 3 ? noise : -HUGE_VAL,
                             token % 31 == 2 ? HUGE_VAL : noise,
                             std::nan(""),
                             1.0};
      return kinds[index / vocabulary % kinds.size()];
    };
    const DeviceTensor logits = random(DType::bf16, {rows, vocabulary}, logit);
    const DeviceTensor tokens = output(DType::i32, {rows});
    const std::vector<double> wide = values_of(logits);
    const std::vector<float> values(wide.begin(), wide.end());
    const auto sample = Sampler::compile(compiler, {DType::bf16, vocabulary, {warps}});
    for (const auto& [top_k, top_p] :
         {std::pair{1, 1.0}, {5, 1.0}, {40, 0.6}, {161, 1.0}, {20000, 0.9}, {0, 0.3}, {0, 0.95}}) {
      sample.execute(stream, {logits, tokens, 3, top_k, top_p});
      const std::vector<double> drawn = values_of(tokens);
      for (std::int64_t row = 0; row < rows; ++row) {
        const auto own = std::span{values}.subspan(row * vocabulary, vocabulary);
        CHECK(drawn[row] == ops::Draw{3, top_k, top_p, 0}.choose(own, row, row));
      }
    }
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
