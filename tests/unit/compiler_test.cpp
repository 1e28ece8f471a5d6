#include <limits>

#include "jit/kernel_info.hpp"
#include "jit/sass.hpp"
#include "jit/unit.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

std::string hash_of(const Program& program, Arch arch = Arch::sm_90a) {
  return jit::make_unit(program, arch).kernel_hash();
}

fs::path write_project(const TempDir& folder, std::string_view inner_header) {
  folder.write("detail/inner.cuh", inner_header);
  folder.write("detail/outer.cuh", "#pragma once\n#include \"inner.cuh\"\n");
  return folder.write("main.cu",
                      "#include \"detail/outer.cuh\"\nextern \"C\" __global__ void k(int* p) { *p = N; }\n");
}

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("source and config and options and target each change the key") {
  const Program base = tiny_program();
  Program source = base;
  source.source += " ";
  Program options = base;
  options.options.emplace_back("--use_fast_math");
  CHECK(hash_of(base) == hash_of(tiny_program()));
  for (const Program& other : {source, options, tiny_program(1)}) CHECK(hash_of(other) != hash_of(base));
  CHECK(hash_of(base, Arch::sm_80) != hash_of(base));
}

TEST_CASE("editing an included header changes the key and moving it does not") {
  const TempDir here;
  const TempDir there;
  const Compiler compiler{Arch::sm_90a};
  const auto build = [&](const fs::path& path) { return compiler.compile(Program::load(path)).binary(); };

  const Binary first = build(write_project(here, "constexpr int N = 12345;\n"));
  CHECK_CONTAINS(first.ptx(), "12345");
  CHECK(build(write_project(there, "constexpr int N = 12345;\n")).key() == first.key());
  CHECK(build(write_project(there,
                            "\xEF\xBB\xBF"
                            "constexpr int N = 12345;\r\n"))
            .key() == first.key());

  const Binary edited = build(write_project(here, "constexpr int N = 54321;\n"));
  CHECK(edited.key() != first.key());
  CHECK_CONTAINS(edited.ptx(), "54321");
}

TEST_CASE("a user's kernel may include kjit's device headers and its own") {
  const Program program{.source = R"(#include <kjit/common/reduce.cuh>
                                     #include "lanes.h"
                                     extern "C" __global__ void sum(float* p) { *p = kjit::device::group_sum<lanes>(*p); })",
                        .headers = {{"lanes.h", "constexpr int lanes = 32;"}}};
  CHECK_CONTAINS(Compiler{Arch::sm_80}.compile(program).binary().ptx(), "shfl.sync.bfly");
}

TEST_CASE("a config reaches the kernel exactly") {
  Config config;
  config.set("tenth", 0.1F).set("third", 1.0 / 3).set("lowest", std::numeric_limits<std::int64_t>::min());
  config.set("huge", HUGE_VALF).set("yes", true).set("list", std::vector{3, 5}).set("T", DType::f16);
  const Program program{
      .source = R"(static_assert(Config::tenth == 0.1f && Config::third == 1.0 / 3 && Config::yes);
                                     static_assert(Config::lowest == -0x7fffffffffffffffLL - 1 && Config::huge > 3.4e38f);
                                     static_assert(Config::list[1] == 5 && sizeof(Config::T) == 2);
                                     extern "C" __global__ void k() {})",
      .config = config};
  CHECK_NOTHROW(Compiler{Arch::sm_90a}.compile(program));
  CHECK_ERROR(InvalidArgument, "identifier", config.set("a; int b", 1));
}

TEST_CASE("a compile error names the file and the line") {
  const Compiler compiler{Arch::sm_90a};
  Program program = tiny_program();
  program.source = "#include \"mine.cuh\"\n";
  program.headers["mine.cuh"] = "\n\nconstexpr int a = Config::misspelt;\n";
  CHECK_ERROR(CompileError, "mine.cuh(3)", compiler.compile(program));
  program.headers.clear();
  CHECK_ERROR(CompileError, "mine.cuh", compiler.compile(program));
}

TEST_CASE("options that would escape the key are refused") {
  CHECK_ERROR(InvalidArgument, "include_dirs", hash_of({.options = {"-I/usr/include"}}));
  CHECK_ERROR(InvalidArgument, "stale", hash_of({.options = {"--pch"}}));
}

TEST_CASE("many programs compile at once and equal ones compile once") {
  const TempDir cache;
  const std::vector programs{tiny_program(1), tiny_program(2), tiny_program(1), tiny_program(1)};
  const auto modules = Compiler{Arch::sm_86, {.cache_dir = cache.path()}}.compile_all(programs);
  CHECK(std::ranges::count_if(modules,
                              [](const Module& m) { return m.binary().origin() == Origin::nvrtc; }) == 2);
  CHECK(modules[0].binary().key() == modules[3].binary().key());
  CHECK(modules[0].binary().key() != modules[1].binary().key());
}

TEST_CASE("a binary knows its kernels' resources and parameters") {
  const Program program{.source = R"(struct Pair { double a; char b; };
      extern "C" __global__ void k(float* p, int i, double d, Pair pair) {
        __shared__ float s[64];
        s[threadIdx.x] = d + pair.a;
        __syncthreads();
        *p = s[i];
      })"};
  const Module module = Compiler{Arch::sm_90a}.compile(program);
  REQUIRE(module.binary().kernels().size() == 1);
  CHECK(module.binary().kernels()[0].shared_bytes == 256);
  CHECK(module.binary().kernels()[0].registers > 0);
  using enum jit::Parameter::Kind;
  CHECK(jit::parse_parameters(module.binary().ptx(), "k") ==
        std::vector<jit::Parameter>{{integer, 8}, {integer, 4}, {floating, 8}, {bytes, 16}});
  CHECK_ERROR(Unavailable, "Context", module.kernel("k"));
  CHECK_ERROR(InvalidArgument, "it has: k", module.kernel("other"));
}

TEST_CASE("spills are reported") {
  const Program program{.source = R"(extern "C" __global__ void k(volatile float* p) {
        float held[64];
        for (int i = 0; i < 64; ++i) held[i] = p[i];
        for (int i = 0; i < 64; ++i) p[i] = held[63 - i];
      })",
                        .options = {"--maxrregcount=24"}};
  CHECK(Compiler{Arch::sm_90a}.compile(program).binary().kernels()[0].spill_bytes > 0);
}

TEST_CASE("mnemonics match by whole parts") {
  CHECK(jit::mnemonic_matches("IMMA.SP.16864.S8.S8", "IMMA.SP"));
  CHECK(jit::mnemonic_matches("IMMA.SP.16864.S8.S8", "imma.s8"));
  CHECK_FALSE(jit::mnemonic_matches("IMMA.16832.S8.S8", "IMMA.SP"));
  CHECK_FALSE(jit::mnemonic_matches("IMMA.SP.16864.S8.S8", "IMMA.S"));
  CHECK_FALSE(jit::mnemonic_matches("HGMMA.64x8x16", "MMA"));
  CHECK(jit::is_tensor_core("HGMMA.64x8x16.F32"));
  CHECK_FALSE(jit::is_tensor_core("HFMA2.MMA"));
  CHECK(jit::count_mnemonics("k:\n /*0000*/ @!P0 LDG.E R4, [R2] ;\n /*0010*/ EXIT ;\n") ==
        std::map<std::string, int>{{"EXIT", 1}, {"LDG.E", 1}});
}

TEST_SUITE_END();

}  // namespace kjit::test
