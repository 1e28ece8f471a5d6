#define DOCTEST_CONFIG_IMPLEMENT
#include "support/support.hpp"

#include "core/text.hpp"

int main(int argc, char** argv) {
  const kjit::test::TempDir cache;
  const kjit::test::ScopedVariable private_cache{"KJIT_CACHE_DIR", cache.path()};

  doctest::Context context{argc, argv};
  const bool listing = std::ranges::any_of(
      std::span{argv, argv + argc}, [](std::string_view argument) { return argument.starts_with("--list"); });
  if (!listing && kjit::environment("KJIT_REQUIRE_GPU").value_or("0") == "0" && kjit::devices().empty()) {
    context.addFilter("test-suite-exclude", "gpu");
  }
  return context.run();
}
