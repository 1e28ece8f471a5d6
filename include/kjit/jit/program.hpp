#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <kjit/core/export.hpp>
#include <kjit/jit/config.hpp>

namespace kjit {

/// CUDA C++ to compile.
///
/// An #include is looked for beside its includer if it is in quotes, in `headers`, among kjit's own
/// (<kjit/common/...>), in `include_dirs`, and last among the standard headers and the toolkit's. The
/// compiler sees no other file, so the cache key covers all that it reads.
struct KJIT_API Program {
  std::string name = "kernel.cu";  ///< What logs call the source.
  std::string source{};
  Config config{};
  std::map<std::string, std::string> headers{};  ///< Text by include name.
  std::vector<std::filesystem::path> include_dirs{};
  std::vector<std::string> options{};  ///< For NVRTC, one to a string: "--use_fast_math".
  std::vector<std::string> kernels{};  ///< Templates to instantiate: "reduce<float, 256>".

  /// A source file, with its folder as the include directory.
  static Program load(const std::filesystem::path& path);
};

}  // namespace kjit
