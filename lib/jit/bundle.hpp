// Bundles on disk, as docs/formats.md describes them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/files.hpp"
#include "jit/entry.hpp"

namespace kjit::jit {

/// One kernel of a bundle.
struct BundleItem {
  Arch arch;
  std::string kernel_hash;
  Json spec{};            // as it was asked for; null for a user's program
  Json tuning{};          // as it was planned
  std::string spec_id{};  // set if the spec left its tuning to kjit
};

class Bundle {
 public:
  /// Reads the index. Throws InvalidArgument if it is missing or damaged.
  explicit Bundle(const fs::path& folder);

  /// Replaces an earlier bundle at `folder` in one step, and refuses to replace anything else.
  static void write(const fs::path& folder, const std::vector<BundleItem>& items,
                    const std::vector<Binary>& binaries);

  /// Throws unless `write` may use `folder`.
  static void require_replaceable(const fs::path& folder);

  const std::vector<BundleItem>& items() const noexcept { return items_; }
  bool holds(Arch arch) const;

  const Json* tuning_for(const std::string& spec_id, Arch arch) const;

  /// Throws InvalidArgument if the bundle should have the kernel and it is missing or damaged.
  std::optional<Entry> load(const std::string& kernel_hash) const;

  /// Its folder, targets and maker, for messages.
  std::string describe() const;

 private:
  fs::path folder_;
  std::string made_by_;
  std::vector<BundleItem> items_;
};

}  // namespace kjit::jit
