#pragma once

#include <future>
#include <map>
#include <memory>
#include <mutex>

#include <kjit/jit/binary.hpp>
#include <kjit/jit/program.hpp>

#include "jit/disk_cache.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {

/// Gives each program's binary from the nearest place that has it: memory, then disk, then NVRTC.
/// Threads and processes that ask for one key at once share one compile.
class Store {
 public:
  Store(const fs::path& cache_dir, std::uint64_t cache_bytes);

  /// `spec` is what entries and messages call the program.
  Binary get(const Program& program, Arch arch, const std::string& spec);

 private:
  using SharedEntry = std::shared_ptr<const Entry>;

  std::pair<Entry, Origin> fetch(const Unit& unit, const std::string& kernel_hash,
                                 const std::string& spec) const;

  DiskCache disk_;
  std::mutex mutex_;
  std::map<std::string, std::shared_future<SharedEntry>> memory_;
};

}  // namespace kjit::jit
