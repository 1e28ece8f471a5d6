#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <kjit/jit/program.hpp>
#include <kjit/runtime/context.hpp>
#include <kjit/runtime/kernel.hpp>

namespace kjit {

namespace detail {
struct CompilerState;
}

/// What is left unset comes from the environment.
struct CompilerOptions {
  std::optional<std::filesystem::path> cache_dir{};  ///< KJIT_CACHE_DIR, or kjit under XDG_CACHE_HOME.
  std::optional<std::uint64_t> cache_bytes{};        ///< KJIT_CACHE_SIZE, or 1 GiB.
};

/// Compiles programs through the memory and disk caches. Any number of threads may share one.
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
