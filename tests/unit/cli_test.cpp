#include "core/json.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

struct Cli {
  Json compile() const {
    return Json::parse(run_kjit({"compile", spec, "--arch", "sm_86", "--json"}).output).array().at(0);
  }

  TempDir folder;
  ScopedVariable cache{"KJIT_CACHE_DIR", folder / "cache"};
  ScopedVariable no_gpu{"CUDA_VISIBLE_DEVICES", ""};
  fs::path spec = folder.write("a spec; $x.json", R"({"op": "rms_norm", "hidden": 256})");
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(Cli, "kjit list shows fields and defaults") {
  CHECK_CONTAINS(run_kjit({"list"}).output, "tuning.heads_per_thread");
  CHECK(Json::parse(run_kjit({"list", "--json"}).output).array().at(0).at("op").string() == "rms_norm");
}

TEST_CASE_FIXTURE(Cli, "kjit compile says whether a spec was cached") {
  CHECK_FALSE(compile().at("cached").boolean());
  CHECK(compile().at("cached").boolean());
  CHECK(compile().at("op").string() == "rms_norm");
}

TEST_CASE_FIXTURE(Cli, "kjit inspect takes a spec or the start of a key") {
  const std::string key = compile().at("key").string().substr(0, 8);
  CHECK_CONTAINS(run_kjit({"inspect", key}).output, "registers");
  CHECK_CONTAINS(run_kjit({"inspect", key, "--ptx"}).output, ".target sm_86");
  CHECK_CONTAINS(run_kjit({"inspect", spec, "--source"}).output, "hidden = 256");
  CHECK_CONTAINS(run_kjit({"inspect", key, "--sass"}).output, "LDG.E.128");
  CHECK(run_kjit({"inspect", "--expect", "LDG.128", "--expect", "STG.128", key}).status == 0);
  CHECK(run_kjit({"inspect", key, "--expect", "HMMA"}).status == 1);
  CHECK(run_kjit({"inspect", "0123456789"}).status == 2);
}

TEST_CASE_FIXTURE(Cli, "kjit cache lists and verifies and prunes") {
  const std::string key = compile().at("key").string();
  CHECK_CONTAINS(run_kjit({"cache", "path"}).output, (folder / "cache").native());
  CHECK_CONTAINS(run_kjit({"cache", "ls"}).output, key);
  CHECK(run_kjit({"cache", "verify"}).status == 0);

  fs::resize_file(folder / ("cache/" + key + ".kjit"), 500);
  CHECK(run_kjit({"cache", "verify"}).status == 1);
  CHECK_CONTAINS(run_kjit({"cache", "prune"}).output, "removed 1");
  compile();
  CHECK_CONTAINS(run_kjit({"cache", "prune"}).output, "kept 1");
  CHECK_CONTAINS(run_kjit({"cache", "prune", "--max-size", "0"}).output, "kept 0");
}

TEST_CASE_FIXTURE(Cli, "bad input exits with 2 and names the cause") {
  const fs::path odd =
      folder.write("odd.json", R"({"op": "rope", "heads": 1, "head_dim": 8, "rotary_dim": 3})");
  const std::vector<std::pair<std::vector<std::string>, const char*>> cases{
      {{"compile", odd}, "odd.json\": rope: rotary_dim must be even"},
      {{"check", odd}, "rotary_dim"},
      {{"compile", folder / "absent.json"}, "absent.json"},
      {{"compile", spec, "--arch", "sm_70"}, "sm_70"},
      {{"bench", spec, "--size", "keys=1"}, "no size \"keys\""},
      {{"compile"}, "SPEC"},
      {{"frobnicate"}, "frobnicate"}};
  for (const auto& bad : cases) {
    const ProcessResult result = run_kjit(bad.first);
    CHECK(result.status == 2);
    CHECK_CONTAINS(result.errors, bad.second);
  }
}

TEST_CASE_FIXTURE(Cli, "with no GPU doctor gives the remedy and check fails") {
  const ProcessResult doctor = run_kjit({"doctor"});
  CHECK(doctor.status == 0);
  CHECK_CONTAINS(doctor.output, "missing  GPU");
  CHECK(run_kjit({"check", spec}).status == 1);

  const ScopedVariable wrong{"KJIT_NVRTC", "/nowhere"};
  CHECK(run_kjit({"doctor"}).status == 1);
  CHECK_CONTAINS(run_kjit({"compile", spec}).errors, "KJIT_NVRTC");
}

TEST_SUITE_END();

}  // namespace kjit::test
