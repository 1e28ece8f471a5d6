#include <atomic>
#include <thread>

#include "eval/gate.hpp"
#include "ops/tokens/sample.hpp"
#include "support/faults.hpp"
#include "support/gpu.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

using models::Corpus;
using models::GateMode;

struct Hybrid : Gpu {
  Hybrid() { write_random_model(folder); }

  Decoder load(DecoderOptions options = {}) const {
    options.engine = DecoderEngine::composed;
    return Decoder::load(compiler, folder.path(), options);
  }

  Corpus record() const {
    Corpus corpus;
    for (const int length : {1, 40, 150}) corpus.items.push_back({length, "", random_tokens(length)});
    Decoder decoder = load();
    models::record(decoder, corpus, true);
    return corpus;
  }

  TempDir folder;
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Hybrid, "a decoder repeats itself and stays within its bound of the reference") {
  const Corpus corpus = record();
  corpus.save(folder / "first");
  record().save(folder / "second");
  CHECK((read_text(folder / "first") == read_text(folder / "second")));
  Decoder reference = Decoder::load_reference(folder.path());
  CHECK(models::check(reference, corpus, GateMode::changed_kernel).failure == "");
  Decoder chunked = load({.max_context = 200, .chunk = 33});
  CHECK(models::check(chunked, corpus, GateMode::changed_kernel).failure == "");
}

TEST_CASE_FIXTURE(Hybrid, "generate gives the tokens of steps, and draws as the op's reference does") {
  Decoder decoder = load();
  using enum DecoderEngine;
  for (const auto& [temperature, engine] : {std::pair{0.0, composed}, {0.9, composed}, {0.9, megakernel}}) {
    decoder.use_engine(engine);
    REQUIRE(decoder.engine() == engine);
    const GenerateOptions options{.max_tokens = 20,
                                  .temperature = temperature,
                                  .top_k = 30,
                                  .top_p = 0.9,
                                  .seed = 5,
                                  .end_tokens = std::vector<int>{}};
    decoder.reset();
    const std::vector<int> tokens = decoder.generate(random_tokens(11), options);
    const std::vector<float> after = decoder.logits();
    decoder.reset();
    decoder.prefill(random_tokens(11));
    for (const int token : tokens) {
      CHECK(token == ops::Draw{temperature, 30, 0.9, 5}.choose(decoder.logits(), decoder.position(), 0));
      decoder.step(token);
    }
    CHECK(decoder.logits() == after);
  }
}

TEST_CASE_FIXTURE(Hybrid, "the changed-kernel mode catches planted faults") {
  const Corpus corpus = record();
  for (const Fault& fault : {Fault{"recurrent/strip.cuh", "-decay * key_scale", "-key_scale"},
                             Fault{"norm/rms_norm.cuh", "scaled<Config::one_plus>", "scaled<false>"},
                             Fault{"rotary/qkv_postprocess.cuh", "p.positions[token];",
                                   "p.positions[token] + (p.tokens == 1 && p.positions[0] > 0);"}}) {
    compiler = faulty_compiler(context, fault);
    Decoder faulty = load();
    const std::string failure = models::check(faulty, corpus, GateMode::changed_kernel).failure;
    MESSAGE(fault.file, ": ", failure);
    CHECK_FALSE(failure.empty());
  }
}

TEST_CASE_FIXTURE(Hybrid, "a broken kernel cannot widen its own bound") {
  compiler = faulty_compiler(context, {"recurrent/strip.cuh", "-decay * key_scale", "decay * key_scale"});
  CHECK_ERROR(Error, "a kernel is broken", record());
}

TEST_CASE_FIXTURE(Hybrid, "logits with no possible token are an error, and a reset mends the decoder") {
  const std::vector<int> sound =
      load().generate(std::array{1, 2}, {.max_tokens = 4, .end_tokens = std::vector<int>{}});
  // Of all logits, the first token's alone is NaN until it is fed.
  plant_nan(folder, "embed_tokens.weight");
  Decoder decoder = load();
  for (const double temperature : {0.0, 1.0}) {
    CHECK_ERROR(Error, "no token is possible",
                decoder.generate(std::array{1, 0}, {.temperature = temperature}));
    CHECK_ERROR(Error, "reset the decoder", decoder.logits());
    decoder.reset();
  }
  CHECK(decoder.generate(std::array{1, 2}, {.max_tokens = 4, .end_tokens = std::vector<int>{}}) == sound);
}

TEST_CASE_FIXTURE(Hybrid, "loading does not mind a thread that synchronises the device") {
  std::atomic<int> failures = 0;
  std::jthread other{[&](const std::stop_token& stop) {
    while (!stop.stop_requested())
      failures += message_of<Error>([&] { context.synchronize(); }) != "nothing was thrown";
  }};
  for (int i = 0; i < 30; ++i) CHECK(load().generate(std::array{1}, {.max_tokens = 1}).size() == 1);
  other = {};
  CHECK(failures == 0);
}

TEST_CASE_FIXTURE(Hybrid, "a decoder's sm_80 code stays within the bound") {
  const Corpus corpus = record();
  use_sm_80();
  Decoder older = load();
  CHECK(models::check(older, corpus, GateMode::changed_kernel).failure == "");
}

TEST_CASE_FIXTURE(Hybrid, "a long prompt takes no memory beyond what loading did") {
  const auto bytes_for = [&](int max_context) {
    const std::size_t before = context.pool().used_bytes();
    Decoder decoder = load({max_context, 64});
    const std::size_t loaded = context.pool().used_bytes();
    decoder.prefill(random_tokens(max_context));
    CHECK(std::isfinite(decoder.logits()[0]));
    CHECK(context.pool().used_bytes() == loaded);
    return loaded - before;
  };
  constexpr std::size_t cache_and_position = 2 * 2 * 2 * 32 * 2 + 4;
  CHECK(bytes_for(4096) - bytes_for(2048) <= 2048 * cache_and_position + (128 << 10));
}

TEST_SUITE_END();

}  // namespace kjit::test
