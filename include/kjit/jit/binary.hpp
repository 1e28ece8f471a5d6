#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <kjit/core/arch.hpp>
#include <kjit/core/export.hpp>

namespace kjit {

namespace jit {
struct Entry;
}

/// What one kernel uses, as ptxas reports it.
struct KernelResources {
  std::string name;  ///< Its symbol.
  int registers = 0;
  int shared_bytes = 0;  ///< Static shared memory only.
  int stack_bytes = 0;
  int spill_bytes = 0;  ///< Spill stores plus spill loads.
};

/// Where a compile request was served from.
enum class Origin { nvrtc, memory, disk, bundle };

KJIT_API std::string_view to_string(Origin origin) noexcept;

/// A compiled program: its cubin and what is known about it. Needs no GPU. Copies share their data.
class KJIT_API Binary {
 public:
  /// "<kernel hash>-<compiler>"
  std::string key() const;
  Arch arch() const noexcept;
  Origin origin() const noexcept { return origin_; }
  std::span<const KernelResources> kernels() const noexcept;

  /// One, unless an op's kernels were compiled side by side.
  std::vector<std::string_view> cubins() const;
  const std::string& cubin() const noexcept;  ///< The first.
  const std::string& ptx() const noexcept;    ///< Of them all.
  const std::string& log() const noexcept;

  /// The generated Config, the source and its headers, one after the other. The toolkit's are only named.
  const std::string& source() const noexcept;

  /// Runs nvdisasm; throws Unavailable if there is none.
  std::string sass() const;

 private:
  friend struct detail::Access;
  Binary(std::shared_ptr<const jit::Entry> entry, Origin origin)
      : state_{std::move(entry)}, origin_{origin} {}

  std::shared_ptr<const jit::Entry> state_;
  Origin origin_;
};

}  // namespace kjit
