#include "jit/toolkit.hpp"

#include <unistd.h>

#include <algorithm>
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

/// `subfolders` of each place where a toolkit is usually kept.
void append_toolkits(Folders& folders, std::initializer_list<std::string_view> subfolders) {
  Folders roots;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) append_path_list(roots, variable);
  roots.insert(roots.end(), {"/usr/local/cuda", "/opt/cuda", "/usr"});
  roots.insert(roots.end(), added_toolkits.begin(), added_toolkits.end());
  for (const fs::path& root : roots) {
    for (const std::string_view subfolder : subfolders) folders.push_back(root / subfolder);
  }
}

std::vector<fs::path> search(const Folders& folders, std::span<const std::string_view> names) {
  std::vector<fs::path> found;
  for (const fs::path& folder : folders) {
    for (const std::string_view name : names) {
      const fs::path path = fs::absolute(folder / name);
      if (::access(path.c_str(), R_OK) == 0 && std::ranges::find(found, path) == found.end())
        found.push_back(path);
    }
  }
  return found;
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

std::vector<fs::path> find_libraries(std::span<const std::string_view> names) {
  Folders folders;
  append_path_list(folders, "LD_LIBRARY_PATH");
  append_toolkits(folders, {"lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"});
  return search(folders, names);
}

std::vector<fs::path> find_nvrtcs() {
  if (const auto chosen = named_by("KJIT_NVRTC")) return {*chosen};
  return find_libraries(std::array<std::string_view, 2>{"libnvrtc.so.13", "libnvrtc.so.12"});
}

std::vector<fs::path> toolkit_include_dirs(const fs::path& nvrtc) {
  std::error_code ignored;
  const fs::path library = fs::canonical(nvrtc, ignored).parent_path();
  fs::path root = library.parent_path();
  if (library.filename().native().ends_with("-linux-gnu")) root = root.parent_path();  // Debian's
  Folders folders{root / "include", root / "include/cccl"};
  if (root.filename() == "cuda_nvrtc") {  // CUDA 12's wheels have a folder each
    for (const char* wheel : {"cuda_runtime", "cuda_nvcc", "cuda_cccl"})
      folders.push_back(root.parent_path() / wheel / "include");
  }
  std::erase_if(folders, [&](const fs::path& folder) { return !fs::is_directory(folder, ignored); });
  return folders;
}

fs::path find_nvdisasm() {
  if (const auto chosen = named_by("KJIT_NVDISASM")) return *chosen;
  std::error_code ignored;
  Folders folders{fs::read_symlink("/proc/self/exe", ignored).parent_path()};
  append_path_list(folders, "PATH");
  append_toolkits(folders, {"bin"});
  const auto found = search(folders, std::array<std::string_view, 1>{"nvdisasm"});
  if (found.empty()) {
    fail<Unavailable>(
        "nvdisasm was not found. Run `make setup` in kjit's checkout, or install the toolkit's cuda-nvdisasm "
        "package or, for Python, nvidia-cuda-nvdisasm; or set KJIT_NVDISASM to its path");
  }
  return found[0];
}

}  // namespace kjit::jit
