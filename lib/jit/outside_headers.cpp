#include "jit/outside_headers.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/text.hpp"
#include "jit/build_id.hpp"
#include "jit/embedded.hpp"
#include "jit/includes.hpp"
#include "jit/toolkit.hpp"

namespace kjit::jit {
namespace {

constexpr std::string_view integers = "kjit/standard/integers.h";
constexpr std::string_view maths = "kjit/standard/maths.h";

std::string include_of(std::string_view name) { return fmt::format("#include <{}>\n", name); }

bool is_among(std::string_view name, std::string_view names) {
  return std::ranges::count(split(names, ' '), name) > 0;
}

std::optional<std::string> standard_header(std::string_view name, bool for_toolkit) {
  if (is_among(name, "cstdint stdint.h cstddef stddef.h climits limits.h cinttypes inttypes.h"))
    return include_of(integers);
  if (is_among(name, "cmath math.h cfloat float.h")) return include_of(maths);
  if (is_among(name, "cstdio stdio.h cstdlib stdlib.h cstring string.h"))
    return include_of("kjit/standard/library.h");
  if (for_toolkit) return std::nullopt;  // it names the others only where the compiler is not NVRTC
  if (name == "limits") return include_of("kjit/standard/limits.h");
  if (is_among(name,  // NVRTC has these built in
               "cassert assert.h initializer_list new stdbool.h cuda_runtime.h device_launch_parameters.h"))
    return "";
  if (name == "algorithm") return include_of("kjit/standard/algorithm.h");
  if (is_among(name,
               "array atomic bit bitset complex concepts expected functional iterator mdspan memory numbers "
               "numeric optional ratio span tuple type_traits utility variant"))
    return include_of(fmt::format("cuda/std/{}", name)) + "namespace std { using namespace ::cuda::std; }\n";
  return std::nullopt;
}

/// The text in quotes that follows the log's first `opening`.
std::string_view quoted_after(std::string_view& log, std::string_view opening) {
  log.remove_prefix(std::min(log.find(opening), log.size()));
  if (log.empty()) return {};
  log.remove_prefix(opening.size());
  return log.substr(0, log.find('"'));
}

}  // namespace

CompletedUnit::CompletedUnit(Unit own, const fs::path& nvrtc)
    : unit{std::move(own)}, own_files_{unit.files.size()} {
  if (unit.complete) return;
  toolkit_ = toolkit_include_dirs(nvrtc);
  unit.folders.insert(unit.folders.end(), toolkit_.begin(), toolkit_.end());
  gather_includes(unit, standard_header);
}

CompletedUnit CompletedUnit::with_prelude() const {
  CompletedUnit more = *this;
  const auto add = [&](std::string_view name, std::string_view text) {
    if (std::ranges::count(unit.files, name, &SourceFile::name) > 0) return;
    SourceFile& file = more.unit.files.emplace_back(SourceFile{std::string{name}, std::string{text}});
    file.paths = {file.name};
  };
  add("kjit/prelude.h", include_of(integers) + include_of(maths));
  more.unit.options.emplace(more.unit.options.begin(), "--pre-include=kjit/prelude.h");  // ahead of snippets
  for (const std::string_view name : {integers, maths}) add(name, find_embedded(name)->text);
  return more;
}

bool CompletedUnit::prelude_mends(std::string_view log) {
  const auto declares = [](std::string_view file, std::string_view name) {
    const std::string_view text = find_embedded(file)->text;
    return text.find(fmt::format("#define {} ", name)) != std::string_view::npos ||
           text.find(fmt::format(" {};", name)) != std::string_view::npos ||
           text.find(fmt::format("#define {}(", name)) != std::string_view::npos;
  };
  while (!log.empty()) {
    const std::string_view name = quoted_after(log, "identifier \"");
    if (!name.empty() && (declares(integers, name) || declares(maths, name))) return true;
  }
  return false;
}

std::string CompletedUnit::compiler_id(const std::string& nvrtc_build) const {
  if (unit.files.size() == own_files_) return nvrtc_build;
  Hasher hasher;
  hasher.add(nvrtc_build).add(unit.lookups);
  for (const SourceFile& file : std::span{unit.files}.subspan(own_files_))
    hasher.add(file.name).add(file.text());
  return hasher.hex().substr(0, build_id_digits);
}

std::string CompletedUnit::listing() const {
  std::string text;
  for (std::size_t i = 0; i < unit.files.size(); ++i) {
    text += fmt::format("// ==== {} ====\n", unit.files[i].name);
    if (i < own_files_) text += unit.files[i].written + '\n';
  }
  return text;
}

std::string CompletedUnit::remedy_for(std::string_view log) const {
  const std::string_view name = quoted_after(log, "open source file \"");
  if (name.empty()) return {};
  std::vector<std::string> folders;
  folders.reserve(toolkit_.size());
  for (const fs::path& folder : toolkit_) folders.push_back(quote(folder.native()));
  return fmt::format(
      "\n{} is not among the program's headers or in its include_dirs, and {}. If it is CUDA's, install the "
      "toolkit's cuda-cudart-dev and cuda-cccl or, beside NVRTC's wheel, nvidia-cuda-runtime, "
      "nvidia-cuda-crt and nvidia-cuda-cccl. Headers for the host, such as <iostream>, have no place in a "
      "kernel's source",
      quote(name), folders.empty() ? "NVRTC has no headers beside it" : "not in " + join(folders));
}

}  // namespace kjit::jit
