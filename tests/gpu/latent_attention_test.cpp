#include "ops/attention/latent_attention.hpp"

#include "support/gpu.hpp"

namespace kjit::test {
namespace {

using Samples = std::vector<ops::Sample<Json>>;

Samples random_specs(int count, Random random) {
  Samples samples;
  for (int trial = 0; trial < count; ++trial) {
    const LatentAttentionSpec latent{.dtype = random.one_of({DType::bf16, DType::f16}),
                                     .heads = random.one_of({1, 7, 16, 20, 64, 96}),
                                     .latent_dim = 128 * (4 - trial % 4),
                                     .rotary_dim = random.one_of({0, 8, 32, 64, 64}),
                                     .page_size = random.one_of({1, 8, 16, 64, 256}),
                                     .scale = 0.05 * random.between(1, 4),
                                     .batch_invariant = trial % 3 == 2};
    samples.push_back({ops::spec_to_json(latent),
                       {{"tokens", random.between(1, 9)},
                        {"cached", random.between(0, 900)},
                        {"batch", random.between(1, 5)}}});

    const int head_dim = 8 * random.between(2, 32);
    const PrefillAttentionSpec expanded{.query_heads = 4,
                                        .kv_heads = random.one_of({1, 4}),
                                        .head_dim = trial == 0 ? 192 : head_dim,
                                        .page_size = random.one_of({0, 2, 16}),
                                        .value_dim = trial == 0 ? 128 : 8 * random.between(1, head_dim / 8)};
    samples.push_back({ops::spec_to_json(expanded),
                       {{"tokens", random.between(1, 200)},
                        {"cached", random.between(0, 600)},
                        {"batch", random.between(0, 3)}}});
  }
  return samples;
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "latent attention matches float64, absorbed and expanded") {
  check_parity(random_specs(8, Random{1}));
}

TEST_CASE_FIXTURE(Gpu, "latent attention's code for older chips matches float64") {
  use_sm_80();
  check_parity(random_specs(3, Random{2}));
  use_code_for(Arch::sm_89);
  check_parity(random_specs(1, Random{3}));
}

TEST_CASE_FIXTURE(Gpu, "latent attention matches float64 when a block takes many jobs") {
  const LatentAttentionSpec spec{.heads = 2, .latent_dim = 128, .page_size = 16, .scale = 0.1};
  const Samples many{{ops::spec_to_json(spec), {{"tokens", 1}, {"cached", 140}, {"batch", 400}}}};
  check_parity(many);
  use_sm_80();
  check_parity(many);
}

TEST_CASE_FIXTURE(Gpu, "latent attention matches float64 when pairs of blocks share their keys") {
  const auto sample = [](int latent_dim, int page_size, int tokens, int cached, int batch) {
    const LatentAttentionSpec spec{
        .heads = 66, .latent_dim = latent_dim, .page_size = page_size, .scale = 0.1};
    return Samples::value_type{ops::spec_to_json(spec),
                               {{"tokens", tokens}, {"cached", cached}, {"batch", batch}}};
  };
  check_parity({sample(128, 16, 1, 70, 400),  // many jobs from a list
                sample(128, 16, 150, 0, 1),   // and with none
                sample(512, 8, 1, 1500, 3),   // keys that are cut
                sample(512, 8, 2, 200, 70)});
}

TEST_SUITE_END();

}  // namespace kjit::test
