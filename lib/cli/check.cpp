#include <fmt/core.h>

#include "cli/inputs.hpp"
#include "registry/parity.hpp"

namespace kjit::cli {

Status check(const Options& options) {
  const Context gpu = chosen_gpu(options);
  const Compiler compiler{gpu};
  auto specs = chosen_specs(options.specs, compiler.arch());
  std::vector<ops::Sizes> default_sizes;
  default_sizes.reserve(specs.size());
  for (const auto& spec : specs) default_sizes.push_back(spec.type().check_sizes);
  if (options.specs.empty()) {
    for (const registry::OpType* type : registry::op_types()) {
      for (const auto& [spec, sizes] : type->samples()) {
        specs.emplace_back(spec);
        default_sizes.push_back(sizes);
      }
    }
  }

  const auto compiled = registry::compile_all(compiler, specs);
  int passes = 0;
  int failures = 0;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    for (const ops::Sizes& sizes : chosen_sizes(options, specs[i].type(), {default_sizes[i]})) {
      const registry::Parity parity = registry::check_parity(gpu, *compiled[i], sizes);
      ++(parity.passed() ? passes : failures);
      fmt::print("{}  {}  {}: {}\n", parity.passed() ? "ok  " : "FAIL", specs[i].label(),
                 registry::to_string(sizes),
                 parity.passed() ? fmt::format("worst error {:.2f} of the tolerance", parity.worst)
                                 : parity.report());
    }
  }
  fmt::print("{} passed, {} failed on {}\n", passes, failures, gpu.device().name);
  return failures == 0 ? success : failed;
}

}  // namespace kjit::cli
