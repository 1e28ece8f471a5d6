#include <kjit/registry/bundle.hpp>

#include "cli/inputs.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/bundle.hpp"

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

void add_bundle(const fs::path& folder, BundleContents& contents) {
  const jit::Bundle bundle{folder};
  for (const jit::BundleItem& item : bundle.items()) {
    if (item.spec.is_null())
      fail("{} holds a program of your own; build it anew with write_bundle", quote(folder.native()));
    contents.specs.push_back(item.spec.dump());
  }
}

}  // namespace

Status bundle(const Options& options) {
  BundleContents contents{.archs = chosen_archs(options)};
  CompilerOptions compiler = chosen_tuning(options);
  compiler.bundles.emplace();
  for (const std::string& name : options.specs) {
    if (std::error_code ignored; fs::is_directory(name, ignored)) {
      add_bundle(name, contents);
      compiler.bundles->emplace_back(name);
    } else {
      for (const auto& spec : chosen_specs({name}, contents.archs[0]))
        contents.specs.push_back(spec.json().dump());
    }
  }
  const std::size_t kernels = write_bundle(options.out, contents, compiler);
  fmt::print("{} kernels in {}\n", kernels, jit::Bundle{options.out}.describe());
  return success;
}

}  // namespace kjit::cli
