#include "jit/bundle.hpp"
#include "cli/inputs.hpp"
#include "cli/model_inputs.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "model/checkpoint.hpp"
#include "ops/spec_checks.hpp"
#include "registry/model_bundle.hpp"

namespace kjit::cli {
namespace {

std::vector<Arch> chosen_archs(const Options& options) {
  std::vector<Arch> archs;
  for (const std::string& list : options.archs) {
    for (const std::string_view name : split(list, ',')) archs.push_back(parse_arch(name));
  }
  if (!archs.empty()) return archs;
  if (devices().empty()) fail("--arch is needed, since there is no GPU to take the target from");
  return {chosen_arch(options)};
}

std::vector<int> chosen_grids(const Options& options) {
  std::vector<int> grids;
  if (!options.blocks) return grids;
  for (const std::string_view count : split(*options.blocks, ',')) {
    grids.push_back(parse_int("--blocks", count));
    ops::require_range("--blocks", grids.back(), 1, 1024);
  }
  return grids;
}

/// Which ops a quantised model takes depends on its tensors.
models::ModelConfig bundled_config(const fs::path& folder) {
  models::ModelConfig config = models::ModelConfig::load(folder);
  return config.scheme ? models::Checkpoint{folder}.config() : config;
}

void add_bundle(const fs::path& folder, BundleContents& contents, bool has_models) {
  const jit::Bundle bundle{folder};
  for (const jit::BundleItem& item : bundle.items()) {
    if (item.spec.is_null())
      fail("{} holds a program of your own; build it anew from its source", quote(folder.native()));
    if (item.spec != registry::megakernel_item) {
      contents.specs.push_back(item.spec.dump());
    } else if (!has_models) {
      fail("{} holds a megakernel; name its model with --model", quote(folder.native()));
    }
  }
}

}  // namespace

Status bundle(const Options& options) {
  if (options.specs.empty() && options.models.empty()) fail("give a SPEC or --model");
  require_source_for_flags(options);
  const std::vector<int> grids = chosen_grids(options);
  std::vector<models::ModelConfig> configs;
  configs.reserve(options.models.size());
  for (const std::string& folder : options.models) configs.push_back(bundled_config(folder));
  BundleContents contents{.archs = chosen_archs(options)};
  CompilerOptions compiler = chosen_tuning(options);
  compiler.bundles.emplace();
  for (const std::string& name : options.specs) {
    if (std::error_code ignored; fs::is_directory(name, ignored)) {
      add_bundle(name, contents, !options.models.empty());
      compiler.bundles->emplace_back(name);
    } else if (is_source(name)) {
      contents.programs.push_back(chosen_program(options, name));
    } else {
      for (const auto& spec : chosen_specs({name}, contents.archs[0]))
        contents.specs.push_back(spec.json().dump());
    }
  }
  const std::size_t kernels = registry::write_model_bundle(options.out, contents, configs, grids, compiler);
  fmt::print("{} kernels in {}\n", kernels, jit::Bundle{options.out}.describe());
  return success;
}

}  // namespace kjit::cli
