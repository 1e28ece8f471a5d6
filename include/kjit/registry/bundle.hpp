#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <kjit/runtime/compiler.hpp>

namespace kjit {

struct BundleContents {
  std::vector<std::string> specs{};  ///< JSON: each one spec, as from `to_json`, or an array of them.
  std::vector<Program> programs{};
  std::vector<Arch> archs{};
};

/// Compiles everything for every target, with no need of a GPU, into a folder that CompilerOptions::bundles
/// can name. It replaces an earlier bundle there, and nothing else. Returns how many kernels it holds.
KJIT_API std::size_t write_bundle(const std::filesystem::path& folder, const BundleContents& contents,
                                  const CompilerOptions& options = {});

}  // namespace kjit
