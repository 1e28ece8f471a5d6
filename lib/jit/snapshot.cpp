#include "jit/snapshot.hpp"

#include <unistd.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/directives.hpp"
#include "jit/includes.hpp"
#include "jit/line_info.hpp"

namespace kjit::jit {
namespace {

void link(const fs::path& place, const fs::path& target) {
  if (::symlink(target.c_str(), place.c_str()) != 0 && errno != EEXIST) fail_on_file("create", place);
}

SourceFile forwarding(std::string name, const fs::path& target) {
  return {.name = std::move(name), .written = fmt::format("#include {}\n", literal_path(target))};
}

/// NVRTC remembers a header by its path with each ".." struck out, which after a link is another header's.
bool may_be_mistaken(const SourceFile& file) {
  return std::ranges::any_of(file.paths, [](const std::string& path) {
    std::error_code missing;
    return path.starts_with('/') && path.find("..") != std::string::npos &&
           !fs::equivalent(path, fs::path{path}.lexically_normal(), missing);
  });
}

/// With a guard for its `#pragma once`, and nothing by which NVRTC would skip it unread.
std::string guarded(std::string_view text, std::size_t number) {
  std::string result = fmt::format("#if 0\n#endif\n#ifndef __kjit_once_{}\n", number);
  const char* copied = text.data();
  for (const Directive& directive : directives_of(text)) {
    if (directive.name != "pragma" || word_at(directive.rest) != "once") continue;
    result.append(copied, directive.name.data()) += fmt::format("define __kjit_once_{} ", number);
    copied = directive.rest.data();
  }
  return result.append(copied, text.data() + text.size()) += "#endif\n";
}

}  // namespace

Snapshot::Snapshot(const Unit& unit) : unit_{.arch = unit.arch, .kernels = unit.kernels} {
  constexpr int deepest = 256;
  const std::string& main = unit.files[0].name;
  const auto parents = unit.most_parents + std::ranges::count(fs::path{main}, "..");
  for (int i = 0; i < std::min<int>(parents, deepest); ++i) padding_ /= "_";

  make_directories(mirror(""));
  const bool needs_guards = std::ranges::any_of(unit.files, may_be_mistaken);
  for (std::size_t i = 0; i < unit.files.size(); ++i) {
    const SourceFile& file = unit.files[i];
    const fs::path copy = root_.path() / std::to_string(i);
    std::string name = file.name;
    std::ranges::replace_if(name, needs_escape, '_');
    const std::string text = fmt::format("#line 1 \"{}\"\n{}\n", name, file.written);
    write_file_atomically(copy, needs_guards ? guarded(text, i) : text);
    for (const fs::path path : file.paths) {
      link(mirror(place_folder(path.parent_path())) / path.filename(), copy);
    }
  }
  // NVRTC starts beside the name that it is given, which is in the working directory.
  const fs::path entrance = mirror(main).replace_filename("kjit-main");
  link(entrance, root_.path() / "0");
  unit_.files.push_back(forwarding(main, entrance));
  for (const std::string& path : unit.absolute_names) unit_.files.push_back(forwarding(path, mirror(path)));

  constexpr std::string_view pre_include = "--pre-include=";
  for (const std::string& option : unit.options) {
    if (option.starts_with(pre_include)) {
      unit_.options.push_back(
          fmt::format("{}{}", pre_include, mirror(option.substr(pre_include.size())).native()));
    } else if (option != "--no-source-include") {
      unit_.options.push_back(option);
    }
  }
  std::vector<fs::path> folders = unit.folders;
  folders.emplace(folders.begin() + unit.own_folders, standard_folder);
  folders.emplace(folders.begin());
  std::set<fs::path> listed;  // nvcc takes a folder once, which an #include_next notices
  for (const fs::path& folder : folders) {
    if (const fs::path& real = place_folder(folder); listed.insert(real).second)
      unit_.options.push_back("--include-path=" + mirror(real).native());
  }
}

fs::path Snapshot::mirror(const fs::path& path) const {
  return root_.path() / (path.is_absolute() ? "disk" : "memory") / padding_ / path.relative_path();
}

const fs::path& Snapshot::place_folder(const fs::path& folder) {
  if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
  const fs::path next =
      folder.has_relative_path() ? place_folder(folder.parent_path()) / folder.filename() : folder;
  std::error_code ignored;
  fs::path real = next.is_absolute() ? fs::canonical(next, ignored) : fs::path{};
  if (real.empty()) real = next.lexically_normal();
  make_directories(mirror(real));
  if (next.is_absolute() && fs::is_symlink(next, ignored)) link(mirror(next), mirror(real));
  return folders_[folder] = std::move(real);
}

}  // namespace kjit::jit
