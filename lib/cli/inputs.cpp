#include "cli/inputs.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::cli {
namespace {

ops::Sizes parse_sizes(std::string_view text) {
  ops::Sizes sizes;
  for (const std::string_view piece : split(text, ',')) {
    const auto equals = piece.find('=');
    if (equals == std::string_view::npos) fail("expected NAME=N, got {}", quote(piece));
    sizes[lowercase(trim(piece.substr(0, equals)))] = parse_count(piece.substr(equals + 1));
  }
  return sizes;
}

}  // namespace

Arch chosen_arch(const Options& options) {
  if (!options.arch.empty()) return parse_arch(options.arch);
  const std::vector<Device> gpus = devices();
  return gpus.empty() ? Arch::sm_90a : gpus[0].arch();
}

CompilerOptions chosen_tuning(const Options& options) {
  if (!options.gpu_model.empty()) return {.gpu_model = options.gpu_model};
  if (!options.arch.empty() || !options.archs.empty() || devices().empty()) return {};
  return {.gpu_model = devices()[0].name};
}

std::vector<registry::AnySpec> chosen_specs(const std::vector<std::string>& files, Arch arch) {
  std::vector<registry::AnySpec> all;
  for (const std::string& file : files) {
    const auto specs = registry::load_specs(file);
    if (specs.empty()) fail("{} holds no spec", quote(file));
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const std::string where =
          specs.size() == 1 ? quote(file) : fmt::format("{}: spec {}", quote(file), i + 1);
      blaming(where, [&] { specs[i].plan(arch); });
      all.push_back(specs[i]);
    }
  }
  return all;
}

std::vector<ops::Sizes> chosen_sizes(const Options& options, const registry::OpType& type,
                                     std::vector<ops::Sizes> defaults) {
  if (options.sizes.empty()) return defaults;
  std::vector<ops::Sizes> chosen;
  for (const std::string& text : options.sizes) {
    blaming("--size",
            [&] { chosen.push_back(registry::override_sizes(type, defaults.at(0), parse_sizes(text))); });
  }
  return chosen;
}

Context chosen_gpu(const Options& options) {
  for (const auto& spec : chosen_specs(options.specs, chosen_arch(options))) {
    chosen_sizes(options, spec.type(), {spec.type().check_sizes});
  }
  return Context{options.device};
}

}  // namespace kjit::cli
