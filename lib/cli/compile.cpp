#include <fmt/core.h>

#include "cli/inputs.hpp"
#include "core/text.hpp"
#include "jit/entry.hpp"

namespace kjit::cli {

Status compile(const Options& options) {
  require_source_for_flags(options);
  const Compiler compiler{chosen_arch(options), chosen_tuning(options)};
  std::vector<std::string> sources;
  std::vector<std::string> others;
  for (const std::string& name : options.specs) (is_source(name) ? sources : others).push_back(name);
  const auto specs = chosen_specs(others, compiler.arch());
  const auto compiled = registry::compile_all(compiler, specs);

  Json::Array rows;
  const auto add = [&](const Binary& binary, const std::string& label, Json::Object row) {
    const bool cached = binary.origin() != Origin::nvrtc;
    if (!options.json) {
      fmt::print("{}  {}  {:<8}  {}\n", binary.key(), to_string(binary.arch()),
                 cached ? "cached" : "compiled", label);
    }
    row.insert(row.end(), {{"key", binary.key()},
                           {"arch", to_string(binary.arch())},
                           {"cached", cached},
                           {"origin", to_string(binary.origin())},
                           {"kernels", jit::to_json({binary.kernels().begin(), binary.kernels().end()})}});
    rows.emplace_back(std::move(row));
  };
  for (std::size_t i = 0; i < specs.size(); ++i)
    add(compiled[i]->binary(), specs[i].label(),
        {{"op", specs[i].type().name}, {"spec", compiled[i]->spec()}});
  for (const std::string& file : sources)
    add(compile_source(options, compiler, file), quote(file), {{"file", file}});
  if (options.json) fmt::print("{}\n", Json{rows}.dump(true));
  return success;
}

}  // namespace kjit::cli
