#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <kjit/jit/program.hpp>
#include <kjit/runtime/context.hpp>
#include <kjit/runtime/kernel.hpp>

namespace kjit {

namespace detail {
struct CompilerState;
}

/// What is left unset comes from the environment variable named beside it.
struct CompilerOptions {
  std::optional<std::filesystem::path> cache_dir{};  ///< KJIT_CACHE_DIR, or kjit under XDG_CACHE_HOME.
  std::optional<std::uint64_t> cache_bytes{};        ///< KJIT_CACHE_SIZE, or 1 GiB.

  /// KJIT_BUNDLE_PATH. If there are any, one of them must be for the Compiler's target.
  std::optional<std::vector<std::filesystem::path>> bundles{};

  /// KJIT_NO_COMPILE. A kernel that is in no bundle and no cache is then an error.
  std::optional<bool> no_compile{};

  /// KJIT_RECORD. A spec file that every op's spec is added to, for `kjit bundle`.
  std::optional<std::filesystem::path> record{};

  /// KJIT_TUNING_DIR, or `tuning` in the cache's folder.
  std::optional<std::filesystem::path> tuning_dir{};

  /// The GPU whose tuning to use: by default the Context's, or the only one tuned for the target.
  std::optional<std::string> gpu_model{};

  /// KJIT_LINE_INFO. Lets Nsight and compute-sanitizer show source lines.
  std::optional<bool> line_info{};

  /// KJIT_ARCH. The target of a Compiler that has a Context, such as sm_100a, in place of its GPU's usual
  /// one.
  std::optional<Arch> arch{};
};

/// Gives each program from memory, a bundle, the disk cache or NVRTC, in that order. Any number of threads
/// may share one.
class KJIT_API Compiler {
 public:
  explicit Compiler(const Context& context, const CompilerOptions& options = {});

  /// Compiles for inspection and caching alone, and never touches the driver.
  explicit Compiler(Arch arch, const CompilerOptions& options = {});

  Arch arch() const noexcept;

  Module compile(const Program& program) const;

  /// Compiles on all cores.
  std::vector<Module> compile_all(std::span<const Program> programs) const;

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::CompilerState> state_;
};

}  // namespace kjit
