#include "cli/inputs.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "registry/config_values.hpp"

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

bool is_inline(const std::string& spec) {
  std::error_code ignored;
  return (trim(spec).starts_with('{') || trim(spec).starts_with('[')) && !fs::exists(spec, ignored);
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

bool is_source(const std::string& name) {
  const std::string extension = lowercase(fs::path{name}.extension().native());
  return extension == ".cu" || extension == ".cuh";
}

Program chosen_program(const Options& options, const std::string& file) {
  Program program = Program::load(file);
  for (const std::string& setting : options.settings)
    blaming("--set", [&] { registry::set_typed(program.config, setting); });
  for (const std::string& folder : options.include_dirs) {
    if (std::error_code ignored; !fs::is_directory(folder, ignored))
      fail("-I: {} is no folder", quote(folder));
    program.include_dirs.emplace_back(folder);
  }
  program.kernels = options.kernels;
  return program;
}

void require_source_for_flags(const Options& options) {
  if (std::ranges::any_of(options.specs, is_source)) return;
  if (!options.settings.empty() || !options.kernels.empty() || !options.include_dirs.empty())
    fail("--set, --kernel and -I are for a .cu file, and none is given");
}

Binary compile_source(const Options& options, const Compiler& compiler, const std::string& file) {
  Binary binary = compiler.compile(chosen_program(options, file)).binary();
  if (binary.kernels().empty()) log::warn("{} has no kernel; name a template's with --kernel", quote(file));
  return binary;
}

std::vector<registry::AnySpec> chosen_specs(const std::vector<std::string>& files, Arch arch) {
  std::vector<registry::AnySpec> all;
  for (const std::string& file : files) {
    if (is_source(file)) fail("{} is CUDA source, which compile, inspect and bundle take", quote(file));
    const auto specs = is_inline(file) ? blaming(quote(file), [&] { return registry::parse_specs(file); })
                                       : registry::load_specs(file);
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
