#include <cfloat>
#include <climits>

#include "core/json.hpp"
#include "core/text.hpp"
#include "jit/entry.hpp"
#include "jit/kernel_names.hpp"
#include "jit/outside_headers.hpp"
#include "registry/config_values.hpp"
#include "support/fake_driver.hpp"
#include "support/support.hpp"

namespace kjit::test {
namespace {

constexpr const char* templates = R"(
    namespace mine { __global__ void plain(int* p) { *p = 1; } }
    template <class T, int N> __global__ void fill(T* p) { *p = N; })";

std::string typed(std::string_view assignment) {
  Config config;
  registry::set_typed(config, assignment);
  return config.header();
}

/// NVRTC itself is not needed to gather its headers.
struct Toolkit {
  jit::CompletedUnit complete(const std::string& source,
                              const std::string& library = "lib/libnvrtc.so.13") const {
    return {jit::make_unit({.source = source}, Arch::sm_90a), root.write(library, "")};
  }

  TempDir root;
};

}  // namespace

TEST_SUITE_BEGIN("unit");

TEST_CASE("integer types and constants need no include, and a program's own stay") {
  const TempDir cache;
  const auto origin = [&](const char* source) {
    return Compiler{Arch::sm_80, {.cache_dir = cache.path()}}.compile({.source = source}).binary().origin();
  };
  const char* bare = "__global__ void k(uint32_t* p, float* f) { *p = UINT32_MAX; *f = -INFINITY * M_PI; }";
  CHECK(origin(bare) == Origin::nvrtc);
  CHECK(origin(bare) == Origin::disk);
  CHECK(
      origin("typedef unsigned long uint64_t; enum { NAN }; __global__ void k(uint64_t* p) { *p = NAN; }") ==
      Origin::nvrtc);
  CHECK_ERROR(CompileError, "\"misspelt\" is undefined", origin("uint8_t a = misspelt;"));
}

TEST_CASE("the standard headers have the host's values") {
  std::string source = R"(#include <algorithm>
      #include <cfloat>
      #include <climits>
      #include <cmath>
      #include <cstddef>
      #include <cstdint>
      #include <cstdio>
      #include <cstdlib>
      #include <cstring>
      #include <limits>
      struct Pair { char a; double b; };
      static_assert(offsetof(Pair, b) == 8 && std::to_integer<int>(std::byte{3} << 1) == 6);
      static_assert(std::max({1, 3, 2}) == 3 && std::min(2, 1) == 1 && std::clamp(9, 0, 4) == 4);
      static_assert(sizeof(std::sqrt(1)) == 8 && sizeof(std::sqrt(1.F)) == 4 && sizeof(std::fmax(1.F, 1.0)) == 8);
      __global__ void k(double* p, std::uint_fast32_t n) {
        *p = std::exp(*p) + std::isnan(NAN) + std::lround(*p) + std::pow(n, 2) + std::tgammaf(1) + std::isnormal(*p);
        std::memcpy(p + 1, p, std::abs(-8));
        std::printf("%d", std::fpclassify(*p));
      }
      )";
  const auto expect = [&]<class T>(std::string_view expression, T value) {
    const std::string exact = std::is_floating_point_v<T>
                                  ? fmt::format("{:a}", static_cast<double>(value))
                                  : fmt::format("{}ULL", static_cast<std::uint64_t>(value));
    source += fmt::format("static_assert({} == {}, \"{}\");\n", expression, exact, expression);
  };
#define EXPECT(expression) expect(#expression, expression)
#define EXPECT_LIMIT(member) \
  expect(fmt::format("std::numeric_limits<{}>::" #member, name), std::numeric_limits<T>::member)
  const auto limits = [&]<class T>(const char* name, T /*type*/) {
    EXPECT_LIMIT(max()), EXPECT_LIMIT(min()), EXPECT_LIMIT(lowest()), EXPECT_LIMIT(epsilon());
    EXPECT_LIMIT(denorm_min()), EXPECT_LIMIT(round_error()), EXPECT_LIMIT(digits), EXPECT_LIMIT(digits10);
    EXPECT_LIMIT(max_digits10), EXPECT_LIMIT(radix), EXPECT_LIMIT(min_exponent), EXPECT_LIMIT(max_exponent);
    EXPECT_LIMIT(min_exponent10), EXPECT_LIMIT(max_exponent10), EXPECT_LIMIT(is_signed),
        EXPECT_LIMIT(is_exact);
    EXPECT_LIMIT(is_iec559), EXPECT_LIMIT(is_modulo), EXPECT_LIMIT(has_infinity), EXPECT_LIMIT(round_style);
  };
  limits("bool", false), limits("std::int8_t", std::int8_t{}), limits("uint16_t", std::uint16_t{});
  limits("int", 0), limits("int64_t", std::int64_t{}), limits("uint64_t", std::uint64_t{});
  limits("float", 0.0F), limits("double", 0.0);
  EXPECT(CHAR_MAX), EXPECT(INT_LEAST16_MIN), EXPECT(UINTPTR_MAX), EXPECT(PTRDIFF_MIN), EXPECT(INTMAX_MAX);
  EXPECT(UINT8_C(7)), EXPECT(FLT_DIG), EXPECT(FLT_RADIX), EXPECT(DBL_MAX_EXP), EXPECT(FLT_MIN_10_EXP);
#undef EXPECT_LIMIT
#undef EXPECT
  for (const char* standard : {"--std=c++17", "--std=c++20"})
    CHECK_NOTHROW(Compiler{Arch::sm_80}.compile({.source = source, .options = {standard}}));
}

TEST_CASE("the toolkit's headers compile beside the standard ones") {
  std::string source;
  for (const std::string_view name :
       split("cuda.h cuda_runtime.h cuda_fp16.h cuda_bf16.h cuda_fp8.h mma.h cinttypes algorithm cmath "
             "cstdlib cstring limits array atomic bit bitset complex concepts functional initializer_list "
             "iterator memory new numbers numeric optional ratio span tuple type_traits utility variant "
             "cuda/std/cmath cuda/std/cstddef cuda/barrier",
             ' '))
    source += fmt::format("#include <{}>\n", name);
  source +=
      "__global__ void k(const __grid_constant__ CUtensorMap map, half* p) { *p = std::numbers::pi_v<float>; "
      "}";
  CHECK_NOTHROW(Compiler{Arch::sm_90a}.compile({.source = source}));
}

TEST_CASE_FIXTURE(Toolkit, "the key covers the toolkit's headers, even those that a macro names") {
  root.write("include/cccl/cub/top.cuh",
             "#define SYSTEM cuda\n#define INNER <cub/SYSTEM/inner.h>\n#include INNER\n");
  root.write("include/cccl/cub/cuda/inner.h", "int a;");
  const std::string before = complete("#include <cub/top.cuh>").compiler_id("build");
  root.write("include/cccl/cub/cuda/inner.h", "int b;");
  CHECK(complete("#include <cub/top.cuh>").compiler_id("build") != before);
  CHECK(complete("#define A B A\n#define B A/A\n#include A\n").compiler_id("build") == "build");
}

TEST_CASE_FIXTURE(Toolkit, "headers are found beside a wheel's NVRTC, or the error says what to install") {
  const std::string wheel = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12";
  CHECK_CONTAINS(
      complete("#include <cuda_bf16.h>", wheel).remedy_for("could not open source file \"cuda_bf16.h\""),
      "nvidia-cuda-runtime");
  root.write("nvidia/cuda_runtime/include/cuda_bf16.h", "");
  CHECK(complete("#include <cuda_bf16.h>", wheel).unit.files.back().name == "cuda_bf16.h");
  CHECK_ERROR(CompileError, "include_dirs", Compiler{Arch::sm_80}.compile({.source = "#include <iostream>"}));
}

TEST_CASE("kernels are loaded by their names in C++") {
  const FakeDriver driver;
  const Module module = Compiler{Context{}}.compile({.source = templates, .kernels = {"fill<float, 2 * 4>"}});
  CHECK(module.binary().kernels().size() == 2);
  for (const char* name : {"mine::plain", "fill<float,2*4>", "fill<float, 8>", "fill<int, 3>"})
    CHECK_NOTHROW(module.kernel(name));
  CHECK_ERROR(InvalidArgument, "it has: fill<float, 8>, mine::plain", module.kernel("fill"));
  CHECK_ERROR(CompileError, "fill", module.kernel("fill<3, int>"));
  CHECK_ERROR(InvalidArgument, "a kernel's name", module.kernel("fill<int, 1>\n#include </etc/passwd>"));
}

TEST_CASE("an entry of version 2 opens whole") {
  const std::string bytes = read_text(build_dir() / "fixtures/entry-2.kjit");
  const jit::Entry entry = jit::decode(bytes);
  CHECK(jit::readable_name(entry.symbols.at("fill<int, 3>")) == "fill<int, 3>");
  CHECK(entry.cubins().at(entry.cubin_of("second")).find("second") != std::string::npos);
  CHECK(jit::encode(entry) == bytes);
}

TEST_CASE("typed values mean what they say, or are refused") {
  CHECK_CONTAINS(typed("n = 128"), "int n = 128;");
  CHECK_CONTAINS(typed("n=5000000000"), "long long n");
  CHECK_CONTAINS(typed("fast=True"), "bool fast = true;");
  CHECK_CONTAINS(typed("T=BFloat16"), "using T = kjit::device::bf16;");
  CHECK_CONTAINS(typed("list=[1, 2.5]"), "Array<float, 2>");
  CHECK(typed("scale=2f") == typed("scale=2.0"));
  CHECK(typed("small=1E-6") == typed("small=0.000001"));
  CHECK_ERROR(InvalidArgument, "write 10000 or 10000.0", typed("n=1e4"));
  for (const char* bad : {"n", "n=", "n=1,5", "n=1; int m", "a b=1", "n=1e99", "n=[]"})
    CHECK_THROWS_AS(typed(bad), InvalidArgument);
}

TEST_CASE("the command takes source files and inline specs") {
  const TempDir folder;
  const std::string file = folder.write("my kernels.CU", std::string{"#include <cstdint>\r\n"} + templates);
  const std::vector<std::string> flags{file, "--kernel=fill<int, Config::n>", "--set", "n=77",
                                       "--arch=sm_80"};
  const auto run = [&](std::vector<std::string> words) {
    words.insert(words.end(), flags.begin(), flags.end());
    return run_kjit(words);
  };
  CHECK_CONTAINS(run({"inspect"}).output, "fill<int, 77>: ");
  const Json rows = Json::parse(run({"compile", "--json", R"([{"op": "rms_norm", "hidden": 8}])"}).output);
  CHECK(rows.array().at(0).at("op").string() == "rms_norm");
  CHECK(rows.array().at(1).at("cached").boolean());

  REQUIRE(run({"bundle", "--out", folder / "bundle"}).status == 0);
  const ScopedVariable bundle{"KJIT_BUNDLE_PATH", folder / "bundle"};
  CHECK_CONTAINS(run({"compile", "--json"}).output, "\"bundle\"");
  CHECK_CONTAINS(run_kjit({"check", file}).errors, "is CUDA source");
  CHECK_CONTAINS(run_kjit({"compile", "{\"op\": \"rope\"}", "--set=n=1"}).errors, "for a .cu file");
}

TEST_CASE("an op from JSON takes its arguments by name") {
  FakeDriver driver;
  const Context gpu;
  const Stream stream{gpu};
  const auto op = JsonOp::compile(Compiler{gpu}, R"({"op": "rms_norm", "hidden": 8, "weight": "none"})");
  auto y = gpu.pool().allocate<bf16>(stream, {2, 8});
  const auto x = gpu.pool().allocate<bf16>(stream, {2, 8});
  op.execute(stream, {{"y", y}, {"x", x}});
  CHECK(driver.launches.size() == 1);
  CHECK_ERROR(InvalidArgument, "y: expected a tensor that may be written", op.execute(stream, {{"y", x}}));
  CHECK_ERROR(InvalidArgument, "x: expected a tensor", op.execute(stream, {{"x", 3}}));
  CHECK_ERROR(InvalidArgument, "x is given twice", op.execute(stream, {{"x", x}, {"x", x}}));
  CHECK_ERROR(InvalidArgument, "unknown argument \"z\"", op.execute(stream, {{"z", 0.5}}));
}

TEST_SUITE_END();

}  // namespace kjit::test
