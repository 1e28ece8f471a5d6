#include "registry/evidence.hpp"
#include "support/gpu.hpp"
#include "support/impostor.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "a run allows the parity claim unless the kernel is broken") {
  const auto spec = [](std::string_view format = R"("sparsity": "2:4")") {
    return registry::parse_specs(
               fmt::format(R"({{"op": "quant_linear", "in_features": 512, "out_features": 512, {}}})",
                           format))
        .at(0);
  };
  const ops::Sizes sizes{{"rows", 16}};
  registry::Evidence evidence = registry::gather_evidence(spec(), compiler.arch(), {}, context, sizes);
  CHECK(evidence.sound());
  CHECK(registry::judge_claims(evidence).at(0).allowed);
  CHECK(evidence.run->work.skipped_flops == evidence.run->work.flops);

  // Dense INT4 has tensors of the same shapes as INT6 2:4.
  const Impostor broken{spec().compile(compiler), spec(R"("bits": 4)").compile(compiler)};
  evidence.run = registry::measure(context, compiler, broken, sizes);
  CHECK_FALSE(evidence.sound());
  CHECK_FALSE(registry::judge_claims(evidence).at(0).allowed);
}

TEST_SUITE_END();

}  // namespace kjit::test
