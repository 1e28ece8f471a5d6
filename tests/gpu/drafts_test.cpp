#include "support/drafts.hpp"

#include "core/json.hpp"
#include "support/gpu.hpp"
#include "support/random_model.hpp"
#include "support/stories.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("gpu");

TEST_CASE_FIXTURE(GpuModels, "drafts change nothing on the megakernel, with a recurrent state") {
  check_drafts([&](std::string_view config) { return load(config); }, cache_configs()[0], 4);
}

TEST_CASE_FIXTURE(GpuModels, "drafts change nothing on the megakernel, with a window") {
  check_drafts([&](std::string_view config) { return load(config); }, cache_configs()[1], 15);
}

TEST_CASE_FIXTURE(GpuModels, "the composed engine says that it checks no drafts") {
  const Model model = load(cache_configs()[0]);
  const CapturedLog log;
  Decoder decoder{model, {.engine = DecoderEngine::composed, .drafts = 4}};
  CHECK_CONTAINS(log.text, "no drafts will be checked");
  decoder.generate(random_tokens(9), {.end_tokens = std::vector<int>{}});
  CHECK(decoder.draft_counts().checked == 0);
}

TEST_CASE_FIXTURE(GpuModels, "kjit bench times a check of drafts") {
  folder.write("config.json", cache_configs()[0]);
  const ProcessResult result = run_kjit(
      {"bench", "--model", folder.path(), "--random-weights", "--generate=5", "--drafts=4", "--json"});
  REQUIRE_MESSAGE(result.status == 0, result.errors);
  CHECK(Json::parse(result.output).at("checks_per_second").number() > 10);
}

TEST_SUITE_END();

}  // namespace kjit::test
