#include <fmt/core.h>

#include "cli/inputs.hpp"
#include "jit/entry.hpp"

namespace kjit::cli {

Status compile(const Options& options) {
  const Compiler compiler{chosen_arch(options), chosen_tuning(options)};
  const auto specs = chosen_specs(options.specs, compiler.arch());
  const auto compiled = registry::compile_all(compiler, specs);

  Json::Array rows;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const Binary& binary = compiled[i]->binary();
    const bool cached = binary.origin() != Origin::nvrtc;
    if (!options.json) {
      fmt::print("{}  {}  {:<8}  {}\n", binary.key(), to_string(binary.arch()),
                 cached ? "cached" : "compiled", specs[i].label());
    }
    rows.emplace_back(
        Json::Object{{"op", specs[i].type().name},
                     {"key", binary.key()},
                     {"arch", to_string(binary.arch())},
                     {"cached", cached},
                     {"origin", to_string(binary.origin())},
                     {"spec", compiled[i]->spec()},
                     {"kernels", jit::to_json({binary.kernels().begin(), binary.kernels().end()})}});
  }
  if (options.json) fmt::print("{}\n", Json{rows}.dump(true));
  return success;
}

}  // namespace kjit::cli
