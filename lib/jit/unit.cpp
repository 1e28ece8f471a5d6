#include "jit/unit.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/hash.hpp"
#include "core/text.hpp"
#include "jit/includes.hpp"
#include "jit/kernel_names.hpp"

namespace kjit {

Program Program::load(const std::filesystem::path& path) {
  return {.name = path.filename().string(),
          .source = read_file(path, jit::max_source_bytes),
          .include_dirs = {fs::absolute(path).parent_path()}};
}

namespace jit {
namespace {

constexpr std::string_view config_header_name = "kjit/config.h";

struct RefusedOption {
  std::string_view prefix;
  std::string_view reason;
};

constexpr std::string_view use_include_dirs =
    "it reads files outside the cache key; use include_dirs or headers";
constexpr std::string_view no_pch = "a precompiled header can go stale unnoticed";
constexpr std::string_view set_target = "the target belongs to the Compiler";
constexpr std::array<RefusedOption, 8> refused_options{{{"I", use_include_dirs},
                                                        {"include", use_include_dirs},
                                                        {"pre-include", use_include_dirs},
                                                        {"pch", no_pch},
                                                        {"use-pch", no_pch},
                                                        {"create-pch", no_pch},
                                                        {"arch", set_target},
                                                        {"gpu-architecture", set_target}}};

bool has_prefix(std::string_view option, std::string_view prefix) {
  return option.substr(std::min(option.find_first_not_of(" -"), option.size())).starts_with(prefix);
}

std::vector<std::string> options_for(const Program& program, Arch arch, bool has_config) {
  std::vector<std::string> options{fmt::format("--gpu-architecture={}", to_string(arch)),
                                   "--device-as-default-execution-space", "--no-source-include",
                                   "--ptxas-options=-v"};
  if (has_config) options.push_back(fmt::format("--pre-include={}", config_header_name));
  if (std::ranges::none_of(program.options, [](const auto& option) { return has_prefix(option, "std"); })) {
    options.emplace_back("--std=c++20");
  }
  for (const std::string& option : program.options) {
    for (const auto& [prefix, reason] : refused_options) {
      if (has_prefix(option, prefix))
        fail("{}: the option {} is refused: {}", program.name, quote(option), reason);
    }
    options.push_back(option);
  }
  return options;
}

}  // namespace

std::string Unit::kernel_hash() const {
  Hasher hasher;
  hasher.add(std::to_string(files.size()));
  for (const SourceFile& file : files) hasher.add(file.name).add(file.text());
  for (const std::string& option : options) hasher.add(option);
  for (const std::string& kernel : kernels) hasher.add("").add(kernel);
  if (!literal) hasher.add(lookups);
  return hasher.hex().substr(0, kernel_hash_digits);
}

Unit make_unit(const Program& program, Arch arch) {
  // An absolute name would put a path in the key, so only its last part is kept.
  const fs::path name = fs::path{program.name}.lexically_normal();
  if (!name.has_filename()) fail("a program's name must be a file name, got {}", quote(program.name));
  std::vector<SourceFile> roots{{(name.is_absolute() ? name.filename() : name).string(), program.source}};

  std::string config = program.config.header();
  const bool has_config = !config.empty();
  if (has_config) roots.push_back({std::string{config_header_name}, std::move(config)});
  for (const std::string& kernel : program.kernels) require_kernel_name(kernel);
  Unit unit{arch,
            std::move(roots),
            options_for(program, arch, has_config),
            {program.kernels.begin(), program.kernels.end()}};
  for (const auto& [header, text] : program.headers) unit.headers[fs::path{header}.lexically_normal()] = text;
  for (const fs::path& folder : program.include_dirs)
    unit.folders.push_back(fs::absolute(folder.empty() ? "." : folder));
  unit.own_folders = static_cast<int>(unit.folders.size());
  gather_includes(unit);
  return unit;
}

}  // namespace jit
}  // namespace kjit
