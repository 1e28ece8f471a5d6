#include "registry/any_spec.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

/// The targets that run sm_80's code share the samples: each takes one `eighth`, by its number.
void compile_samples(Arch arch, std::optional<int> eighth = {}) {
  std::vector<registry::AnySpec> specs;
  int number = 0;
  for (const registry::OpType* type : registry::op_types()) {
    for (const auto& sample : type->samples()) {
      if (!eighth || number++ % 8 == *eighth) specs.emplace_back(sample.spec);
    }
  }
  for (const auto& op : registry::compile_all(Compiler{arch}, specs)) {
    const Binary& binary = op->binary();
    INFO(op->spec().dump(), "\n", binary.log());
    CHECK(binary.cubin().starts_with("\177ELF"));
    CHECK_CONTAINS(binary.ptx(), fmt::format(".target {}", to_string(arch)));
    CHECK(binary.log().find("warning") == std::string::npos);
    CHECK(binary.log().find("serialized") ==
          std::string::npos);  // how ptxas reports a wgmma that it must wait for
    CHECK_FALSE(binary.kernels().empty());
    CHECK(occurrences(binary.ptx(), "\n.global") <= 1);  // a table at most: each one slows loading
    if (arch != Arch::sm_90a) continue;
    for (const KernelResources& kernel : binary.kernels())
      CHECK(kernel.spill_bytes + kernel.stack_bytes == 0);
  }
}

}  // namespace

TEST_SUITE_BEGIN("compile");

TEST_CASE("every sample compiles for sm_80") { compile_samples(Arch::sm_80); }
TEST_CASE("every sample compiles for sm_90a with no spills") { compile_samples(Arch::sm_90a); }

TEST_CASE("an eighth of the samples compile for each other target") {
  int eighth = -1;
  for (const Arch arch : {Arch::sm_86, Arch::sm_89, Arch::sm_120, Arch::sm_100})
    compile_samples(arch, eighth += 2);
}

TEST_CASE("attention runs on tensor cores") {
  const auto op =
      DecodeAttention::compile(Compiler{Arch::sm_80}, {.query_heads = 32, .kv_heads = 8, .head_dim = 128});
  CHECK_CONTAINS(op.binary().sass(), "HMMA.16816.F32.BF16");
}

TEST_CASE("products use each target's own tensor core instruction") {
  for (const auto& [arch, mnemonic] : {std::pair{Arch::sm_90a, "HGMMA"}, {Arch::sm_80, "HMMA"}}) {
    const Compiler compiler{arch};
    CHECK_CONTAINS(Linear::compile(compiler, {.in_features = 8, .out_features = 8}).binary().sass(),
                   mnemonic);
    CHECK_CONTAINS(Gram::compile(compiler, {.dtype = DType::f32, .columns = 391}).binary().sass(), mnemonic);
    CHECK_CONTAINS(PrefillAttention::compile(compiler, {DType::bf16, 8, 2, 64}).binary().sass(), mnemonic);
  }
}

TEST_CASE("two tunings give two cubins") {
  const Compiler compiler{Arch::sm_90a};
  const auto cubin = [&](int warps) {
    return Rope::compile(compiler, {.heads = 4, .head_dim = 64, .tuning = {.warps = warps}}).binary().cubin();
  };
  CHECK(cubin(2) != cubin(4));
}

TEST_SUITE_END();

}  // namespace kjit::test
