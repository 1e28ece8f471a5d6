// How the megakernel starts, stops and fails.

#include <malloc.h>

#include <map>
#include <thread>

#include "core/json.hpp"
#include "support/faults.hpp"
#include "support/gpu.hpp"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {
namespace {

using enum DecoderEngine;

struct Runs : Gpu {
  Runs() { write_random_model(folder); }

  Decoder load(const DecoderOptions& options = {}) const {
    return Decoder::load(compiler, folder.path(), options);
  }

  std::vector<int> generate(Decoder& decoder, GenerateOptions options) const {
    REQUIRE(decoder.engine() == megakernel);
    if (!options.end_tokens) options.end_tokens.emplace();
    decoder.reset();
    return decoder.generate(prompt, options);
  }

  /// That the context holds the prompt and just these tokens, and that each was the best.
  void check_against_steps(Decoder& decoder, const std::vector<int>& tokens) const {
    const std::vector<float> after = decoder.logits();
    CHECK(decoder.position() == prompt.size() + tokens.size());
    decoder.reset();
    decoder.prefill(prompt);
    for (const int token : tokens) {
      const std::vector<float> logits = decoder.logits();
      REQUIRE(token == std::ranges::max_element(logits) - logits.begin());
      decoder.step(token);
    }
    CHECK(decoder.logits() == after);
  }

  TempDir folder;
  std::vector<int> prompt = random_tokens(62);
};

}  // namespace

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(Runs, "a launch of a few steps equals single steps") {  // short, for the sanitizers
  Decoder decoder = load({.max_context = 80, .max_blocks = 12});
  check_against_steps(decoder, generate(decoder, {.max_tokens = 4}));
}

TEST_CASE_FIXTURE(Runs, "the megakernel stops at the limit, at an end token, and when it is told to") {
  Decoder decoder = load();
  const std::vector<int> all = generate(decoder, {.max_tokens = 600});
  REQUIRE(all.size() == 600);
  check_against_steps(decoder, all);

  std::vector<int> more_than_it_holds(40, -5);
  more_than_it_holds.push_back(all[9]);
  const std::vector<int> until_end{all.begin(), std::ranges::find(all, all[9]) + 1};
  for (const std::vector<int>& ends : {std::vector{all[9]}, more_than_it_holds}) {
    CHECK(generate(decoder, {.max_tokens = 600, .end_tokens = ends}) == until_end);
    check_against_steps(decoder, until_end);
  }

  for (const int count : {1, 2, 66, 67, 300}) {
    std::vector<int> heard;
    const auto hear = [&](int token) {
      heard.push_back(token);
      if (heard.size() % 7 == 2) std::this_thread::sleep_for(std::chrono::milliseconds{1});
      return std::ssize(heard) < count;
    };
    CHECK(generate(decoder, {.max_tokens = 600, .on_token = hear}).size() == count);
    check_against_steps(decoder, heard);
  }
}

TEST_CASE_FIXTURE(Runs, "on_token may use the decoder, or throw") {
  Decoder decoder = load();
  std::vector<int> context_tokens;
  const auto meddle = [&](int token) {
    context_tokens.push_back(token);
    if (context_tokens.size() % 5 == 0) CHECK(std::isfinite(decoder.logits()[0]));
    if (context_tokens.size() % 7 == 0)
      std::ranges::copy(decoder.generate({}, {.max_tokens = 3}), std::back_inserter(context_tokens));
    if (context_tokens.size() > 50) throw Error{"enough"};
    return true;
  };
  CHECK_ERROR(Error, "enough", generate(decoder, {.on_token = meddle}));
  check_against_steps(decoder, context_tokens);
}

TEST_CASE_FIXTURE(Runs, "the megakernel repeats itself to the bit") {
  Decoder decoder = load();
  const std::vector<int> tokens = generate(decoder, {});
  const std::vector<float> logits = decoder.logits();
  for (int run = 1; run < 100; ++run) {
    REQUIRE(generate(decoder, {}) == tokens);
    REQUIRE(decoder.logits() == logits);
  }
}

TEST_CASE_FIXTURE(Runs, "100,000 tokens take no memory") {
  Decoder decoder = load();
  const auto used = [&] { return std::pair{context.pool().used_bytes(), mallinfo2().uordblks}; };
  generate(decoder, {.max_tokens = 4000});
  const auto before = used();
  for (int run = 0; run < 25; ++run) generate(decoder, {.max_tokens = 4000});
  CHECK(used().first == before.first);
  CHECK(used().second <= before.second + (64 << 10));
}

TEST_CASE_FIXTURE(Runs, "a block that stays silent is an error, and a reset mends it") {
  compiler = faulty_compiler(
      context, {"megakernel/embed.cuh", "constexpr int fours",
                "if (block.position_of(0) == 64 && block_index() == 1) return; constexpr int fours"});
  Decoder decoder = load();
  const std::vector<int> before = generate(decoder, {.max_tokens = 2});
  CHECK_ERROR(Error, "waited too long", decoder.generate({}, {.end_tokens = std::vector<int>{}}));
  decoder.use_engine(composed);
  CHECK_ERROR(Error, "reset the decoder", decoder.logits());
  decoder.use_engine(megakernel);
  CHECK(generate(decoder, {.max_tokens = 2}) == before);
  check_against_steps(decoder, before);
}

TEST_CASE_FIXTURE(Runs, "a launch ends where no token is possible") {
  write_random_model(folder, replaced(hybrid_config, "true", "false"));
  Decoder sound = load();
  const std::vector<int> tokens = generate(sound, {.max_tokens = 40});
  const auto unseen =
      std::ranges::find_if(tokens, [&](int token) { return std::ranges::count(prompt, token) == 0; });
  plant_nan(folder, "embed_tokens.weight", std::int64_t{64} * *unseen);
  Decoder decoder = load();
  CHECK_ERROR(Error, "no token is possible", generate(decoder, {.max_tokens = 50}));
  CHECK(decoder.position() == std::ssize(prompt) + (unseen - tokens.begin()) + 1);
}

TEST_CASE_FIXTURE(Runs, "where the megakernel cannot serve, the composed engine does and says so") {
  const auto check_falls_back = [&](const DecoderOptions& options, std::string_view reason) {
    const CapturedLog log;
    Decoder decoder = load(options);
    CHECK(decoder.engine() == composed);
    CHECK_CONTAINS(log.text, reason);
    CHECK(decoder.generate(prompt, {.max_tokens = 1}).size() == 1);
    CHECK_ERROR(InvalidArgument, "a trace needs the megakernel", decoder.trace_step(1));
  };
  compiler = faulty_compiler(context, {"megakernel/embed.cuh", "struct Embed", "\n#error refused\n"});
  check_falls_back({}, "refused");
  compiler = Compiler{context, {.no_compile = true}};
  check_falls_back({.max_blocks = 3}, "compiling is switched off");
}

TEST_CASE_FIXTURE(Runs, "a trace has every block's time in every phase") {
  Decoder decoder = load({.max_blocks = 12});
  decoder.prefill(prompt);
  decoder.step(5);
  const std::vector<float> untraced = decoder.logits();
  decoder.reset();
  decoder.prefill(prompt);
  const Json trace = Json::parse(decoder.trace_step(5));
  CHECK(decoder.logits() == untraced);
  std::map<std::string, int> counts;
  for (const Json& event : trace.at("traceEvents").array()) {
    ++counts[event.at("name").string()];
    REQUIRE(event.at("ts").number() + event.at("dur").number() < 1e6);
  }
  for (const auto& [name, times] : {std::pair{"embed", 1},
                                    {"mixer_in", 4},
                                    {"attend", 2},
                                    {"merge", 2},
                                    {"recur", 2},
                                    {"mlp_out", 4},
                                    {"head", 1}})
    CHECK(counts[name] == 12 * times);
}

TEST_CASE_FIXTURE(Runs, "the commands take an engine, and a corpus remembers its own") {
  const fs::path corpus = folder / "corpus.json";
  for (const auto& [engine, other] : {std::pair{"Composed", "megakernel"}, {"megakernel", "composed"}}) {
    CHECK(run_kjit({"corpus", "build", folder.path(), "--out", corpus, "--engine", engine, "--steps=8"})
              .status == 0);
    CHECK_CONTAINS(run_kjit({"corpus", "check", folder.path(), corpus}).output, "error is 0,");
    CHECK(
        run_kjit({"corpus", "check", folder.path(), corpus, "--engine", other, "--changed-kernel"}).status ==
        0);
  }
  const fs::path trace = folder / "new/trace.json";
  CHECK_CONTAINS(run_kjit({"generate", folder.path(), "--tokens=1,2", "--trace", trace}).errors,
                 "engine: megakernel");
  CHECK_CONTAINS(read_text(trace), "wait for inputs");
  CHECK(run_kjit({"generate", folder.path(), "--tokens=1", "--trace", trace, "--engine=composed"}).status ==
        2);
}

TEST_CASE_FIXTURE(Runs, "a corpus is not built by another engine than the one that was named") {
  write_random_model(folder, latent_configs()[0]);
  const ProcessResult result =
      run_kjit({"corpus", "build", folder.path(), "--out", folder / "corpus", "--engine=megakernel"});
  CHECK(result.status == 1);
  CHECK_CONTAINS(result.errors, "cannot run here");
}

TEST_CASE_FIXTURE(Runs, "on a kind of GPU that has never run it, a wrong megakernel gives way loudly") {
  compiler = faulty_compiler(context, {"megakernel/copies.cuh", "row * stride + 16 * lane", "16 * lane"},
                             Arch::sm_86);
  CapturedLog log;
  CHECK(load({.max_context = 80}).engine() == composed);
  CHECK_CONTAINS(log.text, "it is WRONG on this");
}

TEST_CASE_FIXTURE(Runs, "doctor checks the ops and both engines") {
  const ProcessResult result = run_kjit({"doctor", "--gpu"});
  MESSAGE(result.output);
  CHECK(result.status == 0);
  CHECK_CONTAINS(result.output, "ok       quant_linear");
  CHECK_CONTAINS(result.output, "ok       megakernel, int4");
}

TEST_CASE_FIXTURE(Runs, "a model runs from its bundle with compiling off") {
  REQUIRE(run_kjit({"bundle", "--model", folder.path(), "--out", folder / "bundle"}).status == 0);
  compiler = Compiler{
      context,
      {.cache_dir = folder / "empty", .bundles = std::vector{folder / "bundle"}, .no_compile = true}};
  Decoder decoder = load();
  check_against_steps(decoder, generate(decoder, {.max_tokens = 4}));
  CHECK_CONTAINS(decoder.trace_step(1), "wait for inputs");
}

TEST_SUITE_END();

}  // namespace kjit::test
