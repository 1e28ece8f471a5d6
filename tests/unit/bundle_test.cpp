#include "jit/bundle.hpp"

#include "ops/norm/rms_norm.hpp"
#include "ops/spec_json.hpp"
#include "runtime/compiler_state.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

const RmsNormSpec norm{.hidden = 64};

struct Deployment {
  Deployment() { write_bundle(folder, {{to_json(norm)}, {tiny_program()}, {Arch::sm_90a}}); }

  Compiler server(Arch arch = Arch::sm_90a) const {
    return Compiler{arch, {.cache_dir = root / "empty", .bundles = std::vector{folder}, .no_compile = true}};
  }

  fs::path norm_entry() const { return folder / (jit::Bundle{folder}.items().at(0).kernel_hash + ".kjit"); }

  TempDir root;
  fs::path folder = root / "bundle";
};

/// As the tuner would.
void store_tuning(const CompilerOptions& options, int warps) {
  const Compiler compiler{Arch::sm_90a, options};
  state_of(compiler).tunings.save(ops::spec_id(norm), {{"tuning", Json::Object{{"warps", warps}}}});
}

int warps_under(const Compiler& compiler, const RmsNormSpec& spec = norm) {
  return RmsNorm::compile(compiler, spec).spec().tuning.warps.value();
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(Deployment, "a bundle serves specs and programs and names what it lacks") {
  CHECK(RmsNorm::compile(server(), norm).binary().origin() == Origin::bundle);
  CHECK(server().compile(tiny_program()).binary().origin() == Origin::bundle);
  CHECK_ERROR(Unavailable, R"("hidden":65)", RmsNorm::compile(server(), {.hidden = 65}));
  CHECK((fs::status(norm_entry()).permissions() & fs::perms::owner_write) == fs::perms::none);
  CHECK_FALSE(fs::exists(root / "empty"));
}

TEST_CASE_FIXTURE(Deployment, "a moved bundle needs no NVRTC") {
  fs::rename(folder, root / "moved");
  const ScopedVariable path{"KJIT_BUNDLE_PATH", root / "moved"};
  const ScopedVariable no_nvrtc{"KJIT_NVRTC", "/nowhere"};
  const auto compile = [&](const RmsNormSpec& spec) {
    return run_kjit({"compile", root.write("spec.json", to_json(spec)), "--arch", "90", "--json"});
  };
  CHECK_CONTAINS(compile(norm).output, R"("origin": "bundle")");
  CHECK_CONTAINS(compile({.hidden = 65}).errors, "is in no bundle");
}

TEST_CASE_FIXTURE(Deployment, "a bundle for another target or a damaged one gives a clear error") {
  CHECK_ERROR(InvalidArgument, "no bundle is for sm_80", server(Arch::sm_80));

  write_file_atomically(norm_entry(), read_text(norm_entry()).substr(0, 999));
  CHECK_ERROR(InvalidArgument, "is damaged", RmsNorm::compile(server(), norm));
  fs::remove(norm_entry());
  CHECK_ERROR(InvalidArgument, "is damaged", RmsNorm::compile(server(), norm));

  const std::string index = read_text(folder / "bundle.json");
  const auto alter = [&](std::string_view from, std::string_view to) {
    write_file_atomically(folder / "bundle.json",
                          std::string{index}.replace(index.find(from), from.size(), to));
  };
  alter(R"("warps": 4)", R"("warps": 2)");
  CHECK_ERROR(InvalidArgument, "it is damaged", server());
  alter(R"("version": 1)", R"("version": 2)");
  CHECK_ERROR(InvalidArgument, "update kjit", server());
  fs::remove(folder / "bundle.json");
  CHECK_ERROR(InvalidArgument, "is no bundle", server());
}

TEST_CASE_FIXTURE(Deployment, "a bundle replaces an earlier one and nothing else") {
  const BundleContents other{.programs = {tiny_program(1)}, .archs = {Arch::sm_80, Arch::sm_86}};
  CHECK(write_bundle(folder / "", other) == 2);
  CHECK_FALSE(jit::Bundle{folder}.holds(Arch::sm_90a));

  root.write("bundle/notes.txt", "mine");
  CHECK_ERROR(InvalidArgument, "notes.txt", write_bundle(folder, other));
  CHECK(read_text(folder / "notes.txt") == "mine");
}

TEST_CASE_FIXTURE(Deployment, "stored tuning serves later compiles and travels in bundles") {
  CompilerOptions options{.tuning_dir = root / "tuning", .gpu_model = "Some GPU"};
  store_tuning(options, 2);
  CHECK(warps_under(Compiler{Arch::sm_90a, options}) == 2);
  CHECK(warps_under(Compiler{Arch::sm_90a, options}, {.hidden = 64, .tuning = {.warps = 8}}) == 8);
  CHECK(warps_under(Compiler{Arch::sm_80, options}) == 4);

  write_bundle(folder, {.specs = {to_json(norm)}, .archs = {Arch::sm_90a}}, {.tuning_dir = root / "tuning"});
  CHECK(warps_under(server()) == 2);

  options.gpu_model = "Another GPU";
  CHECK(warps_under(Compiler{Arch::sm_90a, options}) == 4);
  store_tuning(options, 3);
  const CapturedLog log;
  CHECK(warps_under(Compiler{Arch::sm_90a, options}) == 4);
  CHECK_CONTAINS(log.text, "power of two");
  CHECK(warps_under(Compiler{Arch::sm_90a, {.tuning_dir = root / "tuning"}}) == 4);
  CHECK_CONTAINS(log.text, "several GPU models");
}

TEST_CASE_FIXTURE(Deployment, "recorded specs make a bundle") {
  const fs::path record = root / "used.json";
  for (const int hidden : {64, 96, 64})
    RmsNorm::compile(Compiler{Arch::sm_80, {.record = record}}, {.hidden = hidden});
  CHECK(Json::parse(read_text(record)).array().size() == 2);
  CHECK_CONTAINS(run_kjit({"bundle", record, "--arch", "sm_80,sm_90a", "--out", folder}).output, "4 kernels");
  CHECK(RmsNorm::compile(server(), {.hidden = 96}).binary().origin() == Origin::bundle);
}

TEST_CASE("version 1 of a bundle opens whole and is built anew with its plans") {
  const fs::path old = build_dir() / "fixtures/bundle-1";
  const jit::Bundle bundle{old};
  CHECK(bundle.load(bundle.items().at(0).kernel_hash).value().kernels.at(0).name == "rms_norm");

  const TempDir root;
  CHECK(run_kjit({"bundle", old, "--arch", "sm_90a", "--out", root / "new"}).status == 0);
  const Compiler server{
      Arch::sm_90a, {.cache_dir = root / "empty", .bundles = std::vector{root / "new"}, .no_compile = true}};
  CHECK(warps_under(server, {.dtype = DType::f32, .hidden = 4, .weight = NormWeight::none}) == 2);
}

TEST_CASE("version 1 of stored tuning is found and used") {
  const Compiler compiler{
      Arch::sm_90a, {.tuning_dir = build_dir() / "fixtures/tuning-1", .gpu_model = "NVIDIA H100 80GB HBM3"}};
  CHECK(warps_under(compiler, {.dtype = DType::f32, .hidden = 4, .weight = NormWeight::none}) == 2);
  CHECK(Rope::compile(compiler, {.heads = 32, .head_dim = 128}).spec().tuning.warps == 2);
  CHECK(QkvPostprocess::compile(compiler, {.query_heads = 32, .kv_heads = 8, .head_dim = 128})
            .spec()
            .tuning.warps == 2);
  CHECK(DecodeAttention::compile(compiler, {DType::bf16, 32, 8, 128}).spec().tuning.warps == 2);
  CHECK(MergeAttention::compile(compiler, {DType::bf16, 32, 128}).spec().tuning.warps == 2);
  CHECK(Linear::compile(compiler, {DType::bf16, 4096, 4096}).spec().tuning.stages == 3);
  const auto stages_with = [&](Sparsity sparsity) {
    return QuantLinear::compile(compiler, {DType::bf16, 4096, 4096, 6, sparsity}).spec().tuning.stages;
  };
  CHECK(stages_with(Sparsity::two_of_four) == 3);
  CHECK(stages_with(Sparsity::none) != 3);
  CHECK(Gram::compile(compiler, {DType::bf16, 2176}).spec().tuning.stages == 3);
}

TEST_CASE("line information points at source on disk and puts no path in the key") {
  const TempDir root;
  const auto compile = [&](std::string_view cache, bool line_info) {
    return RmsNorm::compile(Compiler{Arch::sm_90a, {.cache_dir = root / cache, .line_info = line_info}}, norm)
        .binary();
  };
  const Binary binary = compile("a", true);
  const fs::path source = root / "a" / (binary.key() + ".src/kjit/common/norm.cuh");
  CHECK_CONTAINS(binary.ptx(), source.native());
  CHECK_CONTAINS(read_text(source), "inverse_rms");
  CHECK(compile("b ü", true).key() == binary.key());
  const CapturedLog log;
  CHECK(compile("odd \"name\\", true).key() == binary.key());
  CHECK_CONTAINS(log.text, "will not find");
  CHECK(compile("a", false).key() != binary.key());
}

TEST_SUITE_END();

}  // namespace kjit::test
