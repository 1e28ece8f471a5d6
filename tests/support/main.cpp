#define DOCTEST_CONFIG_IMPLEMENT
#include "support/support.hpp"

#include "core/text.hpp"

int main(int argc, char** argv) {
  const kjit::test::TempDir cache;
  const kjit::test::ScopedVariable private_cache{"KJIT_CACHE_DIR", cache.path()};

  doctest::Context context{argc, argv};
  if (!kjit::environment_flag("KJIT_REQUIRE_GPU") && kjit::devices().empty()) {
    context.addFilter("test-suite-exclude", "gpu");
  }
  return context.run();
}
