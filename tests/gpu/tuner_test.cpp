#include "registry/tuner.hpp"

#include "registry/timing.hpp"
#include "support/gpu.hpp"
#include "support/impostor.hpp"

namespace kjit::test {
namespace {

registry::SharedOp compile(const Compiler& compiler, const RmsNormSpec& spec) {
  return registry::parse_specs(to_json(spec)).at(0).compile(compiler);
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Gpu, "the tuner improves on a slow plan and later compiles use its result") {
  const TempDir folder;
  const ops::Sizes sizes{{"rows", 16384}};
  const TuneOptions options{.sizes = {sizes}, .compiler = {.tuning_dir = folder.path()}};
  const TuneResult result = tune(context, to_json(RmsNormSpec{.hidden = 512, .tuning = {1024, 32}}), options);
  const TuneCandidate& best = result.candidates.at(0);
  CHECK(result.initial.score > 2 * best.score);

  const auto later = compile(Compiler{context, options.compiler}, {.hidden = 512});
  CHECK(later->spec().at("tuning").dump() == best.tuning);
  const double again = registry::Workload{context, *later, sizes}.microseconds(*later);
  MESSAGE("slow ", result.initial.score, " us, best ", best.score, " us, timed again ", again, " us");
  CHECK(again <= 1.05 * best.score);
}

TEST_CASE_FIXTURE(Gpu, "the tuner rejects a wrong candidate") {
  const auto right = compile(compiler, {.hidden = 512});
  const auto wrong = std::make_shared<Impostor>(right, compile(compiler, {.hidden = 512, .epsilon = 0.01}));
  const auto candidates = registry::race(context, {wrong, right}, {.sizes = {{{"rows", 64}}}});
  CHECK_CONTAINS(candidates[0].rejection, "expected");
  CHECK(candidates[0].microseconds.empty());
  CHECK(candidates[1].rejection.empty());
  CHECK(candidates[1].score > 0);
}

TEST_SUITE_END();

}  // namespace kjit::test
