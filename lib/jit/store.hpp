#pragma once

#include <future>
#include <map>
#include <memory>
#include <mutex>

#include <kjit/jit/binary.hpp>
#include <kjit/jit/program.hpp>

#include "jit/bundle.hpp"
#include "jit/disk_cache.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

class CompletedUnit;
class Nvrtc;

struct StoreSettings {
  Arch arch;
  int driver_major;  // as in NvrtcNeeds
  fs::path cache_dir;
  std::uint64_t cache_bytes;
  std::vector<fs::path> bundles;
  bool no_compile;
  bool line_info;
};

/// Gives each program's binary from the nearest place that has it: memory, a bundle, disk, then NVRTC.
/// Threads and processes that ask for one key at once share one compile.
class Store {
 public:
  explicit Store(const StoreSettings& settings);

  /// `spec` is what entries and messages call the program.
  Binary get(const Program& program, const std::string& spec);

  const std::vector<Bundle>& bundles() const noexcept { return bundles_; }
  bool may_compile() const noexcept { return !settings_.no_compile; }

 private:
  using SharedEntry = std::shared_ptr<const Entry>;

  std::pair<Entry, Origin> fetch(Unit unit, const std::string& kernel_hash, const std::string& spec) const;
  Entry compile(const Nvrtc& nvrtc, CompletedUnit whole, const std::string& kernel_hash,
                const std::string& spec) const;
  Entry fetch_without_compiling(const std::string& kernel_hash, const std::string& spec) const;
  std::string describe_bundles() const;

  StoreSettings settings_;
  std::vector<Bundle> bundles_;
  DiskCache disk_;
  std::mutex mutex_;
  std::map<std::string, std::shared_future<SharedEntry>> memory_;
};

}  // namespace kjit::jit
