#define DOCTEST_CONFIG_IMPLEMENT
#include "support/support.hpp"

#include "core/text.hpp"

int main(int argc, char** argv) {
  const kjit::test::TempDir cache;
  const kjit::test::ScopedVariable private_cache{"KJIT_CACHE_DIR",
                                                 kjit::environment("KJIT_TEST_CACHE").value_or(cache.path())};

  doctest::Context context{argc, argv};
  const std::vector<kjit::Device> gpus = kjit::devices();
  if (gpus.empty() && !kjit::environment_flag("KJIT_REQUIRE_GPU"))
    context.addFilter("test-suite-exclude", "gpu");
  if (!gpus.empty() && gpus[0].compute_capability != 90)
    context.addFilter("source-file-exclude", "*gpu/megakernel_*");
  return context.run();
}
