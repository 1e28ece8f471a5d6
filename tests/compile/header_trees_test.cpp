// Random trees of headers, with nvcc as the oracle.

#include "core/parallel.hpp"
#include "support/header_tree.hpp"

namespace kjit::test {
namespace {

/// Each header adds a number of its own to a sum, and looks for others in every way that there is.
class RandomTree : public HeaderTree {
 public:
  explicit RandomTree(unsigned seed) : random_{seed} {
    for (const char* folder : {"a", "b", "a/sub", "b/sub", "other"}) {
      make_directories(path() / folder);
      for (const char* name : {"x.h", "y.h", "z.h"}) {
        if (random_.between(0, 3) > 0) write(fmt::format("{}/{}", folder, name), header(name[0]));
      }
    }
    fs::create_directory_symlink(random_.one_of({"../b/sub", "../other", "."}), path() / "a/link");
    std::error_code taken;
    fs::create_symlink(random_.one_of({"../other/y.h", "sub/y.h", "../a/y.h"}), path() / "b/y.h", taken);
    source_ =
        "#define TEXT(a) #a\n#define QUOTED(a) TEXT(a)\n#define HAS(a) __has_include(a)\nconstexpr unsigned "
        "sum = 1\n";
    for (int i = 0; i < 3; ++i) source_ += include('w');
    source_ += ";";
  }

  std::string by_kjit() const {
    try {
      return sum_of(source_);
    } catch (const CompileError&) {
      return "an error";
    }
  }

  std::string by_nvcc() const {
    const fs::path main = write("far/from/all/k.cu", program(source_).source);
    const fs::path ptx = path() / "k.ptx";
    Process nvcc{{"/usr/bin/env", "nvcc", "-ptx", "-I", path() / "a", "-I", path() / "b", main, "-o", ptx}};
    return nvcc.wait().status == 0 ? constant_in(read_text(ptx)) : "an error";
  }

 private:
  std::string header(char letter) {
    const int number = random_.between(1, 1 << 20);
    std::string text = fmt::format("+{}\n", number);
    if (random_.between(0, 5) == 0)
      text += fmt::format("#if __has_include_next(<{0}.h>)\n#include_next <{0}.h>\n#endif\n", letter);
    for (int i = random_.between(0, 2); letter != 'z' && i > 0; --i) text += include(letter);
    if (random_.coin()) return "#pragma once\n" + text;
    return fmt::format("#ifndef G{0}\n#define G{0}\n{1}{2}#endif\n", number, text,
                       random_.coin() ? fmt::format("#undef G{}\n", number) : "");
  }

  /// Of a header that is later in the alphabet.
  std::string include(char after) {
    const std::string name = fmt::format(
        "{}{}.h",
        random_.one_of({"", "", "", "", "sub/", "./", "../b/", "sub/../", "link/", "link/../", "../"}),
        static_cast<char>(random_.between(after + 1, 'z')));
    const std::string spelt = random_.coin() ? '"' + name + '"' : '<' + name + '>';
    const auto if_present = [](std::string_view test, std::string_view operand) {
      return fmt::format("#if {0}({1})\n#include {1}\n#else\n+7\n#endif\n", test, operand);
    };
    switch (random_.between(0, 9)) {
      case 0:
        // g++ lets an include pass if a test has missed its header before, so the error has a name of its
        // own.
        return fmt::format(
            "#if __has_include({0})\n/* a */ # /* b */ include \\\n {0} // c\n#else\n#include "
            "<gone.h>\n#endif\n",
            spelt);
      case 1:
        return fmt::format("#undef NAME\n#define NAME {}\n{}", spelt, if_present("__has_include", "NAME"));
      case 2:
        return if_present("__has_include", fmt::format("QUOTED({})", name));
      case 3:
        return if_present("HAS", spelt);
      case 4:
        return fmt::format("#if 0\n#include {}\n#endif\n", spelt);
      default:
        return if_present("__has_include", spelt);
    }
  }

  Random random_;
  std::string source_;
};

}  // namespace

TEST_SUITE_BEGIN("compile");

TEST_CASE("on random trees of headers, kjit and nvcc have the same constant or both fail") {
  REQUIRE_MESSAGE(Process({"/usr/bin/env", "nvcc", "--version"}).wait().status == 0,
                  "nvcc is not on the PATH");
  constexpr int trees = 120;
  std::vector<std::pair<std::string, std::string>> results(trees);
  parallel_for(trees, [&](std::size_t seed) {
    const RandomTree tree{static_cast<unsigned>(seed)};
    results[seed] = {tree.by_kjit(), tree.by_nvcc()};
  });
  int errors = 0;
  for (int seed = 0; seed < trees; ++seed) {
    CHECK_MESSAGE(results[seed].first == results[seed].second, "seed ", seed);
    errors += results[seed].second == "an error" ? 1 : 0;
  }
  MESSAGE(errors, " of ", trees, " trees fail in nvcc");
  CHECK((errors > 5 && errors < trees / 2));
}

TEST_SUITE_END();

}  // namespace kjit::test
