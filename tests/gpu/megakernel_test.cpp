// What the megakernel computes.

#include "engine/megakernel/plan.hpp"
#include "eval/gate.hpp"
#include "support/faults.hpp"
#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

using enum DecoderEngine;
using models::GateMode;

struct Family : Gpu {
  /// On every core, or each load would wait for its own.
  void compile_ahead(const std::vector<std::pair<std::string, int>>& configs_and_blocks) const {
    std::vector<Program> programs;
    programs.reserve(configs_and_blocks.size());
    for (const auto& [config, blocks] : configs_and_blocks) {
      const int grid = std::min(blocks, context.device().multiprocessors);
      programs.push_back(models::MegakernelPlan{parse_config(config), compiler.arch(), {grid}}.program);
    }
    compiler.compile_all(programs);
  }

  void compile_families(const std::vector<int>& grids) const {
    std::vector<std::pair<std::string, int>> all_of_them;
    for (const std::string& config : small_configs()) {
      for (const int blocks : grids) all_of_them.emplace_back(config, blocks);
    }
    compile_ahead(all_of_them);
  }

  void choose(std::string_view config) const { write_random_model(folder, config); }

  Decoder load(DecoderEngine engine, int blocks = all) const {
    Decoder decoder = Decoder::load(compiler, folder.path(),
                                    {.max_context = 33000, .engine = engine, .max_blocks = blocks});
    REQUIRE(decoder.engine() == engine);
    return decoder;
  }

  models::Corpus record_composed() const {
    models::Corpus corpus;
    for (const int length : {1, 40, 150, 1500}) corpus.items.push_back({length, "", random_tokens(length)});
    Decoder decoder = load(composed);
    models::record(decoder, corpus, true);
    return corpus;
  }

  static constexpr int all = 1000;
  TempDir folder;
};

/// Of each step, end to end.
std::vector<float> logits_after(Decoder& decoder, int cached, int steps) {
  decoder.reset();
  if (cached > 0) decoder.prefill(random_tokens(cached));
  std::vector<float> all;
  for (const int token : random_tokens(steps, 2)) {
    decoder.step(token);
    std::ranges::copy(decoder.logits(), std::back_inserter(all));
  }
  return all;
}

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Family, "the megakernel is as near the reference as the composed engine is") {
  const std::vector grids{all, 10};
  compile_families(grids);
  for (const std::string& config : small_configs()) {
    INFO(config);
    choose(config);
    Decoder exact = Decoder::load_reference(folder.path());
    Decoder ops = load(composed);
    const std::vector<float> expected = logits_after(exact, 0, 140);
    const double theirs = mean_difference(logits_after(ops, 0, 140), expected);
    for (const int blocks : grids) {
      Decoder decoder = load(megakernel, blocks);
      const double ours = mean_difference(logits_after(decoder, 0, 140), expected);
      MESSAGE("mean error with up to ", blocks, " blocks: ", ours, "; composed: ", theirs);
      CHECK(ours <= 1.25 * theirs);
    }
  }
}

TEST_CASE_FIXTURE(Family, "the megakernel passes the composed engine's gate at any length") {
  const std::vector grids{all, 82};
  compile_families(grids);
  for (const std::string& config : small_configs()) {
    INFO(config);
    choose(config);
    const models::Corpus corpus = record_composed();
    Decoder ops = load(composed);
    for (const int blocks : grids) {
      Decoder decoder = load(megakernel, blocks);
      const models::Verdict verdict = models::check(decoder, corpus, GateMode::changed_kernel);
      CHECK(verdict.failure == "");
      double largest = verdict.largest_error;
      for (const int cached : {1, 520, 32768})
        largest = std::max(
            largest, largest_difference(logits_after(decoder, cached, 18), logits_after(ops, cached, 18)));
      MESSAGE("largest error with up to ", blocks, " blocks: ", largest, "; E: ", *corpus.bound);
      CHECK(largest <= *corpus.bound);
    }
  }
}

TEST_CASE_FIXTURE(Family, "the megakernel agrees with the composed engine at random sizes") {
  std::vector<std::pair<std::string, int>> trials;
  for (unsigned seed = 1; seed <= 8; ++seed)
    trials.emplace_back(random_config(seed), seed % 2 == 0 ? all : 9);
  compile_ahead(trials);
  for (const auto& [config, blocks] : trials) {
    INFO(config);
    choose(config);
    Decoder exact = Decoder::load_reference(folder.path());
    Decoder ops = load(composed);
    Decoder decoder = load(megakernel, blocks);
    const std::vector<float> theirs = logits_after(ops, 270, 20);
    CHECK(mean_difference(logits_after(decoder, 270, 20), theirs) <=
          mean_difference(logits_after(exact, 270, 20), theirs));
  }
}

TEST_CASE_FIXTURE(Family, "the gate catches faults that are planted in the megakernel") {
  choose(small_configs()[0]);
  const models::Corpus corpus = record_composed();
  for (const Fault& fault :
       {Fault{"megakernel/attention.cuh", "if (latest - earlier_ < tile_keys) insert_fresh(keys, latest);",
              ""},
        Fault{"megakernel/attention.cuh", "seek(position_ - behind)", "seek(position_ + 1)"},
        Fault{"megakernel/merge.cuh", "merges ? count : 0", "merges ? min(count, 2) : 0"},
        Fault{"megakernel/delta.cuh", "store_if(kept_ != nullptr,", "store_if(kept_ != nullptr && i > 0,"}}) {
    compiler = faulty_compiler(context, fault);
    Decoder faulty = load(megakernel);
    const std::string failure = models::check(faulty, corpus, GateMode::changed_kernel).failure;
    MESSAGE(fault.right, ": ", failure);
    CHECK_FALSE(failure.empty());
  }
}

TEST_CASE_FIXTURE(Family, "the engines can take turns") {
  choose(small_configs()[0]);
  const double bound = *record_composed().bound;
  Decoder ops = load(composed);
  Decoder mixed = load(composed);
  Random random{3};
  for (const int token : random_tokens(100)) {
    const DecoderEngine engine = random.coin() ? composed : megakernel;
    mixed.use_engine(engine);
    REQUIRE(mixed.engine() == engine);
    if (random.between(0, 5) == 0) {
      const std::vector<int> prompt = random_tokens(random.between(1, 9), token);
      const std::vector<int> tokens = mixed.generate(prompt, {.max_tokens = 3});
      ops.prefill(prompt);
      for (const int drawn : tokens) ops.step(drawn);
    }
    ops.step(token);
    mixed.step(token);
    CHECK(largest_difference(mixed.logits(), ops.logits()) <= bound);
  }
}

TEST_SUITE_END();

}  // namespace kjit::test
