#include "engine/model_state.hpp"
#include "support/fake_nccl.hpp"
#include "support/gpu.hpp"
#include "support/random_model.hpp"
#include "support/thread_ranks.hpp"

namespace kjit::test {
namespace {

using Errors = std::vector<std::string>;

struct Split : Gpu {
  /// Within twice the error of the whole model on the GPU, and with about half of its weights on each rank.
  void check_two_ranks(const fs::path& path) const {
    const std::vector<float> exact = some_logits(Model::load_reference(path));
    const Model whole = Model::load(compiler, path);
    std::array<std::vector<float>, 2> logits;
    std::array<double, 2> shares{};
    REQUIRE(on_ranks(2, [&](const Ranks& ranks) {
              const Model model = Model::load(compiler, path, ranks);
              shares.at(ranks.rank()) =
                  1.0 * state_of(model).on_gpu->bytes() / state_of(whole).on_gpu->bytes();
              logits.at(ranks.rank()) = some_logits(model);
            }) == Errors(2));
    const double error = mean_difference(logits[0], exact);
    const double usual = mean_difference(some_logits(whole), exact);
    MESSAGE("error ", error, ", whole ", usual, "; shares ", shares[0], " and ", shares[1]);
    CHECK(error < 2 * usual);
    CHECK(logits[1] == logits[0]);
    CHECK(std::ranges::max(shares) < 0.62);  // latents, routers and a lone KV head are repeated
  }

  TempDir folder;
  TempDir out;
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE("two ranks are as near the reference as one, with half of the weights each") {
  check_together<Split>(divisible_configs(), [&](Split& own, const std::string& config) {
    write_random_model(own.folder, config);
    own.check_two_ranks(own.folder.path());
  });
}

TEST_CASE("so are two ranks of a quantised model") {
  const std::array<quant::QuantizeOptions, 4> formats{
      {{"int4", 64, "int4"}, {"int6-2:4", 32}, {"fp8"}, {"int4", 32}}};
  check_together<Split>(std::array{0, 1, 2, 3}, [&](Split& own, int i) {
    write_random_model(own.folder, divisible_configs()[i]);
    quant::quantize(own.folder.path(), own.out / "model", formats.at(i));
    own.check_two_ranks(own.out / "model");
  });
}

TEST_CASE_FIXTURE(Split, "NCCL sums inside the graphs of one rank, and the megakernel stands aside") {
  write_random_model(folder, divisible_configs()[1]);
  const Model model = Model::load(compiler, folder.path(), Ranks::nccl(context, 0, 1, NcclId::make()));
  const Model eager = Model::load(compiler, folder.path(), Ranks{0, 1, [](auto&&... /*unused*/) {}});
  CHECK(some_logits(model) == some_logits(eager));
  const CapturedLog log;
  Decoder decoder{model, {.engine = DecoderEngine::megakernel}};
  CHECK(decoder.engine() == DecoderEngine::composed);
  if (compiler.arch() == Arch::sm_90a) CHECK_CONTAINS(log.text, "it stays on one GPU");
  const std::vector<int> tokens = decoder.generate(random_tokens(9), {.max_tokens = 20});
  CHECK(tokens == Decoder{eager}.generate(random_tokens(9), {.max_tokens = 20}));
  CHECK(tokens ==
        Scheduler{model, {.sequences = 1, .tokens = 128}}.submit({random_tokens(9), 20}).read_all().tokens);
}

TEST_CASE_FIXTURE(Split, "a scheduler's ranks keep NCCL's rules, in graphs and out of them") {
  write_random_model(folder, divisible_configs()[3]);
  const FakeNccl library;
  const NcclId id = NcclId::make();
  const SchedulerOptions options{.sequences = 4, .tokens = 1024};
  CHECK(on_threads(2, [&](int rank, const Ranks::Sum& on_host) {
          const Model model =
              Model::load(compiler, folder.path(), Ranks::nccl(context, rank, 2, id, on_host));
          if (rank > 0) return Scheduler::follow(model, options);
          Scheduler scheduler{model, options};
          const Reply longer = scheduler.submit({random_tokens(150), 30});
          scheduler.submit({random_tokens(5), 9}).read_all();
        }) == Errors(2));
  const auto& calls = library.communicators.at(1).calls;
  for (const bool captured : {false, true})
    CHECK(std::ranges::count(calls, captured, &nccl::Communicator::Call::captured) >= 6);
  CHECK(library.broken_rules() == Errors{});
}

TEST_SUITE_END();

}  // namespace kjit::test
