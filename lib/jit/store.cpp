#include "jit/store.hpp"

#include "core/access.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "jit/kernel_info.hpp"
#include "jit/nvrtc.hpp"

namespace kjit::jit {
namespace {

Entry compile(const Unit& unit, const std::string& kernel_hash, const std::string& spec) {
  const Stopwatch stopwatch;
  NvrtcOutput output = nvrtc::compile(unit);
  Entry entry{.kernel_hash = kernel_hash,
              .nvrtc_build = nvrtc::build_id(),
              .arch = unit.arch,
              .kernels = parse_resources(output.log),
              .spec = spec,
              .cubin = std::move(output.cubin),
              .ptx = std::move(output.ptx),
              .source = unit.listing(),
              .log = std::move(output.log)};
  log::info("compiled {} for {} in {:.0f} ms: {}", entry.key(), to_string(unit.arch),
            stopwatch.milliseconds(), spec);
  return entry;
}

}  // namespace

Store::Store(const fs::path& cache_dir, std::uint64_t cache_bytes) : disk_{cache_dir, cache_bytes} {
  // OpenSSL starts up on first use, which belongs to set-up and not to the first request.
  checksum(Hasher{}.hex());
}

Binary Store::get(const Program& program, Arch arch, const std::string& spec) {
  const Unit unit = make_unit(program, arch);
  const std::string kernel_hash = unit.kernel_hash();

  std::promise<SharedEntry> promise;
  std::unique_lock lock{mutex_};
  const auto [slot, first] = memory_.try_emplace(kernel_hash, promise.get_future());
  const std::shared_future<SharedEntry> future = slot->second;
  lock.unlock();
  if (!first) return detail::Access::make<Binary>(future.get(), Origin::memory);

  try {
    auto [entry, origin] = fetch(unit, kernel_hash, spec);
    log::debug("{} came from {}", entry.key(), to_string(origin));
    promise.set_value(std::make_shared<const Entry>(std::move(entry)));
    return detail::Access::make<Binary>(future.get(), origin);
  } catch (...) {
    // Those waiting share the failure; a later call tries afresh.
    promise.set_exception(std::current_exception());
    lock.lock();
    memory_.erase(kernel_hash);
    throw;
  }
}

std::pair<Entry, Origin> Store::fetch(const Unit& unit, const std::string& kernel_hash,
                                      const std::string& spec) const {
  const std::string key = kernel_hash + "-" + nvrtc::build_id();
  if (auto entry = disk_.load(key)) return {std::move(*entry), Origin::disk};

  const FileLock lock = disk_.lock(key);
  // Another process may have compiled it during the wait.
  if (lock.held()) {
    if (auto entry = disk_.load(key)) return {std::move(*entry), Origin::disk};
  }
  Entry entry = compile(unit, kernel_hash, spec);
  disk_.store(entry);
  return {std::move(entry), Origin::nvrtc};
}

}  // namespace kjit::jit
