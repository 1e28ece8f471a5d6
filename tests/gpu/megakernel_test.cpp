#include <thread>

#include "core/json.hpp"
#include "core/log.hpp"
#include "models/gate.hpp"
#include "runtime/compiler_state.hpp"
#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

using enum DecoderEngine;

const std::vector<int> no_ends;

struct Megakernel : Gpu {
  Megakernel() { write_random_model(folder); }

  Decoder load(const DecoderOptions& options = {}) const {
    Decoder decoder = Decoder::load(compiler, folder.path(), options);
    REQUIRE(decoder.engine() == options.engine.value_or(megakernel));
    return decoder;
  }

  TempDir folder;
};

std::vector<std::vector<float>> logits_after(Decoder& decoder, int cached, int steps) {
  decoder.reset();
  if (cached > 0) decoder.prefill(random_tokens(cached));
  std::vector<std::vector<float>> all;
  for (const int token : random_tokens(steps, 2)) {
    decoder.step(token);
    all.push_back(decoder.logits());
  }
  return all;
}

double worst_difference(const std::vector<std::vector<float>>& a, const std::vector<std::vector<float>>& b) {
  double worst = 0;
  for (std::size_t i = 0; i < a.size(); ++i) worst = std::max(worst, largest_difference(a[i], b[i]));
  return worst;
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Megakernel, "the megakernel is as near the reference as the composed engine is") {
  for (const std::string& config : small_configs()) {
    INFO(config);
    write_random_model(folder, config);
    Decoder reference_decoder = Decoder::load_reference(folder.path());
    const auto expected = logits_after(reference_decoder, 0, 70);
    Decoder ops = load({.engine = composed});
    const double bound = 2 * worst_difference(logits_after(ops, 0, 70), expected);
    for (const int blocks : {1000, 82, 10}) {
      Decoder decoder = load({.max_blocks = blocks});
      const double error = worst_difference(logits_after(decoder, 0, 70), expected);
      MESSAGE(blocks, " blocks: ", error, " of ", bound);
      CHECK(error <= bound);
    }
  }
}

TEST_CASE_FIXTURE(Megakernel, "the megakernel runs a few steps") {
  Decoder decoder = load({.max_context = 64, .max_blocks = 12});
  const std::vector<int> tokens =
      decoder.generate(random_tokens(47), {.max_tokens = 3, .end_tokens = no_ends});
  const std::vector<float> logits = decoder.logits();
  decoder.reset();
  decoder.prefill(random_tokens(47));
  for (const int token : tokens) decoder.step(token);
  CHECK(decoder.logits() == logits);
}

TEST_SUITE_END();

}  // namespace kjit::test
