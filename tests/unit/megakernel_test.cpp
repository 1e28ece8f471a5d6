#include "core/json.hpp"
#include "engine/megakernel/engine.hpp"
#include "kernels_src/megakernel/shares.h"
#include "support/model_configs.hpp"
#include "support/random_model.hpp"

namespace kjit::test {

using device::megakernel::KeySplit;
using device::megakernel::Share;
using models::MegakernelPlan;

TEST_SUITE_BEGIN("unit");

TEST_CASE("shares cover their items once, in whole units") {
  Random random{1};
  for (int trial = 0; trial < 300; ++trial) {
    const int unit = random.one_of({1, 2, 4});
    const int items = unit * random.between(1, random.one_of({20, 300000}));
    const int blocks = random.between(1, 150);
    int next = 0;
    for (int block = 0; block < blocks; ++block) {
      const Share share = Share::of(items, Share::size_for(items, blocks, unit), block);
      REQUIRE((share.count == 0 || (share.first == next && share.count % unit == 0)));
      next += share.count;
    }
    CHECK(next == items);
  }
}

TEST_CASE("a token's keys are cut into no more runs than there are takers, and none is empty") {
  Random random{2};
  for (int trial = 0; trial < 300; ++trial) {
    const int tiles = random.between(1, random.one_of({10, 3000, 1 << 26}));
    const int takers = random.between(1, 150);
    const int whole = random.between(1, 20);
    const KeySplit split{tiles, takers, 4, whole};
    CHECK(split.runs <= (tiles <= whole ? 1 : takers));
    const Share last = Share::of(tiles, split.size, split.runs - 1);
    CHECK(last.count > 0);
    CHECK(last.first + last.count == tiles);
  }
}

TEST_CASE("the megakernel's plan names what it cannot serve") {
  const models::ModelConfig config = parse_config(qwen3_5_4b_config);
  CHECK(MegakernelPlan{config, Arch::sm_90a, {132}}.ring_bytes >= 192 << 10);
  CHECK(MegakernelPlan{parse_config(qwen3_8b_config), Arch::sm_90a, {132}}.ring_bytes >= 192 << 10);
  for (const std::string_view text :
       {qwen3_8b_config, qwen3_5_27b_config, gemma3_27b_config, qwen3_30b_config}) {
    for (const int width : models::megakernel_widths)
      CHECK(MegakernelPlan{packed_config(text, {"int4"}), Arch::sm_86, {82, width}}.shared_bytes == 99 << 10);
  }
  const auto with = [](std::string_view part, std::string_view by) {
    return MegakernelPlan{parse_config(replaced(qwen3_5_4b_config, part, by)), Arch::sm_90a, {132}};
  };
  CHECK_ERROR(Unavailable, "shared memory", with("9216", "65536"));
  models::ModelConfig mixed = parse_config(gemma3_27b_config);
  mixed.layers[1] = parse_config(replaced(llama_1b_config, "2048", "5376")).layers[0];
  CHECK_ERROR(Unavailable, "a norm after every block or after none",
              MegakernelPlan{mixed, Arch::sm_90a, {132}});
}

TEST_CASE("a timeline becomes nested events in microseconds") {
  using enum device::megakernel::Phase;
  const std::vector<device::megakernel::Span> spans{{7500, 0, 0, 8000, embed},
                                                    {7000, 0, 0, 8000, embed},
                                                    {8000, 8250, 9000, 9500, mixer_in},
                                                    {8000, 0, 0, 8000, mixer_in},
                                                    {},
                                                    {}};
  const Json::Array events = Json::parse(models::chrome_trace(spans, 2)).at("traceEvents").array();
  REQUIRE(events.size() == 6);
  CHECK(events[0].at("ts").number() == 0.5);
  CHECK(events[4].dump() ==
        R"({"name":"wait for inputs","ph":"X","pid":0,"tid":0,"ts":1.25,"dur":0.75,"args":{"layer":0}})");
}

TEST_CASE("an engine that a decoder cannot have is refused") {
  const TempDir folder;
  write_random_model(folder);
  Decoder decoder = Decoder::load_reference(folder.path());
  CHECK(decoder.engine() == DecoderEngine::reference);
  CHECK_ERROR(InvalidArgument, "got megakernel", decoder.use_engine(DecoderEngine::megakernel));
  CHECK_ERROR(InvalidArgument, "a trace needs the megakernel", decoder.trace_step(1));
  const Compiler compiler{Arch::sm_90a};
  CHECK_ERROR(InvalidArgument, "got reference",
              Decoder::load(compiler, folder.path(), {.engine = DecoderEngine::reference}));
  CHECK_ERROR(InvalidArgument, "max_blocks", Decoder::load(compiler, folder.path(), {.max_blocks = 0}));
  const ProcessResult result = run_kjit({"generate", folder.path(), "--tokens=1", "--engine=fast"});
  CHECK(result.status == 2);
  CHECK_CONTAINS(result.errors, "expected composed or megakernel");
}

TEST_SUITE_END();

}  // namespace kjit::test
