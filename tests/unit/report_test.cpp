#include "registry/report.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

std::string allowed_in(const Json& report) {
  std::string ids;
  for (const Json& claim : report.at("claims").array())
    ids += claim.at("allowed").boolean() ? claim.at("id").string() + ' ' : "";
  return ids;
}

struct Reports {
  Json report(std::string_view fields, const std::string& arch, int status = 0) const {
    const fs::path spec =
        folder.write("spec.json", fmt::format(R"({{"in_features": 64, "out_features": 8, {}}})", fields));
    CHECK(run_kjit({"report", spec, "--arch", arch, "--out", folder / "out"}).status == status);
    return Json::parse(read_text(folder / "out/report.json"));
  }

  TempDir folder;
  ScopedVariable no_gpu{"CUDA_VISIBLE_DEVICES", ""};
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(Reports, "with no GPU a report allows only what the SASS shows") {
  constexpr std::string_view int4 =
      R"("op": "quant_linear", "bits": 4, "sparsity": "2:4", "group_size": 0, "activation": "int4")";
  CHECK(allowed_in(report(int4, "sm_86")) == "tensor_cores sparse_tensor_cores native_int4 ");
  CHECK(allowed_in(report(int4, "sm_90a")) == "tensor_cores sparse_tensor_cores native_int8 ");
  CHECK(allowed_in(report(R"("op": "quant_linear", "sparsity": "none")", "sm_86")) == "tensor_cores ");

  const Json plain = report(R"("op": "quant_linear", "tensor_cores": false)", "sm_90a");
  CHECK(allowed_in(plain).empty());
  CHECK(plain.at("version").integer() == 1);
  CHECK(plain.at("run").at("status").string() == "not_run");
  CHECK_CONTAINS(plain.at("toolchain").at("nvrtc").string(), "release");
  CHECK_CONTAINS(read_text(folder / "out/report.md"), "| Matches float64 | refused | there was no GPU run");
}

TEST_CASE_FIXTURE(Reports, "a report records a failed compile") {
  const ScopedVariable cache{"KJIT_CACHE_DIR", folder / "cache"};
  const ScopedVariable no_compile{"KJIT_NO_COMPILE", "1"};
  const Json failed = report(R"("op": "linear")", "sm_80", 1);
  CHECK(failed.at("compile").at("status").string() == "failed");
  CHECK(allowed_in(failed).empty());
}

TEST_CASE("a wrong result supports neither parity nor speed") {
  registry::Evidence evidence{Json::Object{{"op", "linear"}}, Arch::sm_90a};
  evidence.run = {.reference_microseconds = 10, .microseconds = 1};
  CHECK(allowed_in(registry::report_json(evidence)) == "parity speedup ");
  evidence.run->parity = {HUGE_VAL, "y[3] is | <nan>\n"};
  CHECK(allowed_in(registry::report_json(evidence)).empty());
  CHECK_CONTAINS(registry::report_markdown(evidence), R"(| refused | y\[3\] is \| \<nan\>  |)");
}

TEST_SUITE_END();

}  // namespace kjit::test
