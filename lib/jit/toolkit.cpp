#include "jit/toolkit.hpp"

#include <unistd.h>

#include <array>
#include <vector>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace kjit::jit {
namespace {

using Folders = std::vector<fs::path>;

Folders added_toolkits;

void append_path_list(Folders& folders, const char* variable) {
  const std::string list = environment(variable).value_or("");
  for (const std::string_view folder : split(list, ':')) folders.emplace_back(folder);
}

/// `subfolder` of each place where a toolkit is usually kept.
void append_toolkits(Folders& folders, std::string_view subfolder) {
  Folders roots;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) append_path_list(roots, variable);
  roots.insert(roots.end(), {"/usr/local/cuda", "/opt/cuda", "/usr"});
  roots.insert(roots.end(), added_toolkits.begin(), added_toolkits.end());
  for (const fs::path& root : roots) folders.push_back(root / subfolder);
}

/// The first of `names` in the first folder with one.
std::optional<fs::path> search(const Folders& folders, std::initializer_list<std::string_view> names) {
  for (const fs::path& folder : folders) {
    for (const std::string_view name : names) {
      if (const fs::path path = folder / name; ::access(path.c_str(), R_OK) == 0) return fs::absolute(path);
    }
  }
  return std::nullopt;
}

std::optional<fs::path> named_by(const char* variable) {
  const auto chosen = environment(variable);
  if (!chosen) return std::nullopt;
  std::error_code ignored;
  if (!fs::is_regular_file(*chosen, ignored))
    fail<Unavailable>("{} is {}, which is no file", variable, quote(*chosen));
  return fs::absolute(*chosen);
}

}  // namespace

void add_toolkit(const fs::path& root) { added_toolkits.push_back(root); }

std::optional<fs::path> find_library(std::initializer_list<std::string_view> names) {
  Folders folders;
  append_path_list(folders, "LD_LIBRARY_PATH");
  for (const char* subfolder : {"lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"}) {
    append_toolkits(folders, subfolder);
  }
  return search(folders, names);
}

fs::path find_nvrtc() {
  auto found = named_by("KJIT_NVRTC");
  if (!found) found = find_library({"libnvrtc.so.13", "libnvrtc.so.12"});
  if (!found) {
    fail<Unavailable>(
        "NVRTC was not found. Install a CUDA toolkit (12.4 or newer) or, for Python, nvidia-cuda-nvrtc; or "
        "set CUDA_HOME to a toolkit, or KJIT_NVRTC to the path of libnvrtc.so");
  }
  return *found;
}

fs::path find_nvdisasm() {
  std::error_code ignored;
  Folders folders{fs::read_symlink("/proc/self/exe", ignored).parent_path()};
  append_path_list(folders, "PATH");
  append_toolkits(folders, "bin");
  auto found = named_by("KJIT_NVDISASM");
  if (!found) found = search(folders, {"nvdisasm"});
  if (!found) {
    fail<Unavailable>(
        "nvdisasm was not found. Run `make setup` in kjit's checkout, or install the toolkit's cuda-nvdisasm "
        "package or, for Python, nvidia-cuda-nvdisasm; or set KJIT_NVDISASM to its path");
  }
  return *found;
}

}  // namespace kjit::jit
