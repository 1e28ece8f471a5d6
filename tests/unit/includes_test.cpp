// Headers are found as nvcc finds them, and the key covers all that could be read.

#include "jit/unit.hpp"
#include "support/header_tree.hpp"

namespace kjit::test {

TEST_SUITE_BEGIN("unit");

TEST_CASE_FIXTURE(HeaderTree, "a name in quotes is first looked for beside its includer") {
  write("a/config.h", "constexpr int a = 100;");
  write("b/config.h", "constexpr int b = 23;");
  write("b/lib.h", "#include \"config.h\"");
  CHECK(sum_of("#include <config.h>\n#include <lib.h>\nconstexpr int sum = a + b;") == "123");

  Program given = program("#include <lib.h>\nconstexpr int sum = b;");
  given.headers["config.h"] = "constexpr int b = 45;";
  CHECK(by_kjit(given) == "45");
}

TEST_CASE_FIXTURE(HeaderTree, "a header is one, by whatever path it is reached") {
  const fs::path once = write("b/sub/once.h", "#pragma once\nconstexpr int sum = 12;");
  make_directories(path() / "a");
  fs::create_symlink(once, path() / "a/link.h");
  CHECK(sum_of(fmt::format(
            "#include <sub/once.h>\n#include <../b/sub/once.h>\n#include <link.h>\n#include \"{}\"",
            once.native())) == "12");
}

TEST_CASE_FIXTURE(HeaderTree,
                  "a header that appears, changes or comes to shadow another changes the result") {
  Program probe = program(
      "#define TEXT(a) #a\n#define JOIN(a, b) TEXT(a##b.h)\n#define NAME(a, b) JOIN(a, b)\n"
      "#if __has_include(NAME(STEM, __CUDA_ARCH__))\n#include NAME(STEM, __CUDA_ARCH__)\n#else\nconstexpr "
      "int sum = 11;\n#endif");
  probe.options = {"-DSTEM=tuned_"};
  CHECK(by_kjit(probe) == "11");
  for (const auto& [folder, value] : {std::pair{"b", "22"}, {"b", "33"}, {"a", "44"}}) {
    write(fmt::format("{}/tuned_800.h", folder), fmt::format("constexpr int sum = {};", value));
    CHECK(by_kjit(probe) == value);
  }
}

TEST_CASE_FIXTURE(HeaderTree, "nothing outside the search is read, and odd paths stay text") {
  const fs::path odd = write("a b,\"c/own.h", "constexpr int sum = 12;").parent_path();
  write("outside.h", "#error outside");
  const ScopedVariable temporary{"TMPDIR", path()};
  std::string source = "#include <own.h>\n";
  for (std::string name = "outside.h"; name.size() < 30; name.insert(0, "../"))
    source += fmt::format("#if __has_include(\"../../{0}\")\n#include \"../../{0}\"\n#endif\n", name);
  CHECK(by_kjit({.name = "my \"k\".cu", .source = source += storing_sum, .include_dirs = {odd}}) == "12");
  CHECK(std::distance(fs::directory_iterator{path()}, {}) == 3);  // with the cache
}

TEST_CASE_FIXTURE(HeaderTree, "a raw string that looks like an include stays as it is") {
  write("b/sub/x.h", "");
  write("b/sub/text.h", "constexpr int sum = sizeof R\"(\n#include \"x.h\"\n)\";");
  CHECK(sum_of("#include <sub/text.h>") == "17");
}

TEST_CASE_FIXTURE(HeaderTree, "a program's key is the one that released bundles and tuning have for it") {
  write("b/detail/inner.h", "constexpr int sum = 5;\n");
  write("b/detail/outer.h", "#pragma once\n#include \"inner.h\"\n#include <cstdint>\n");
  CHECK(jit::make_unit(program("#include <detail/outer.h>"), Arch::sm_80).kernel_hash() ==
        "ff6707743e40bfd6a06699254b7b7073");
}

TEST_SUITE_END();

}  // namespace kjit::test
