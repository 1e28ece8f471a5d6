#include "jit/store.hpp"

#include <algorithm>

#include "core/access.hpp"
#include "core/fail.hpp"
#include "core/fork_delay.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "jit/kernel_info.hpp"
#include "jit/line_info.hpp"
#include "jit/nvrtc.hpp"
#include "jit/profiler_range.hpp"

namespace kjit::jit {
namespace {

Entry compile(const Nvrtc& nvrtc, const Unit& unit, const std::string& kernel_hash, const std::string& spec) {
  const ProfilerRange range{"kjit compile " + spec};
  const Stopwatch stopwatch;
  NvrtcOutput output = nvrtc.compile(unit);
  Entry entry{.kernel_hash = kernel_hash,
              .nvrtc_build = nvrtc.build_id(),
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

const Nvrtc& nvrtc_for(const StoreSettings& settings, const std::string& spec) {
  try {
    return Nvrtc::find({settings.arch, settings.driver_major});
  } catch (const Unavailable& error) {
    fail<Unavailable>("{} is in no bundle, and cannot be compiled: {}", spec, error.what());
  }
}

}  // namespace

Store::Store(const StoreSettings& settings)
    : settings_{settings},
      bundles_{settings.bundles.begin(), settings.bundles.end()},
      disk_{settings.cache_dir, settings.cache_bytes} {
  const auto fits = [&](const Bundle& bundle) { return bundle.holds(settings.arch); };
  if (!bundles_.empty() && std::ranges::none_of(bundles_, fits)) {
    fail("no bundle is for {0}: {1}. Build one with `kjit bundle --arch {0}`", to_string(settings.arch),
         describe_bundles());
  }
  // OpenSSL starts up on first use, which belongs to set-up and not to the first request.
  checksum(Hasher{}.hex());
}

Binary Store::get(const Program& program, const std::string& spec) {
  const ForkDelay delay;
  Unit unit = make_unit(program, settings_.arch);
  if (settings_.line_info) unit.options.emplace_back("--generate-line-info");
  const std::string kernel_hash = unit.kernel_hash();

  std::promise<SharedEntry> promise;
  std::unique_lock lock{mutex_};
  const auto [slot, first] = memory_.try_emplace(kernel_hash, promise.get_future());
  const std::shared_future<SharedEntry> future = slot->second;
  lock.unlock();
  if (!first) return detail::Access::make<Binary>(future.get(), Origin::memory);

  try {
    auto [entry, origin] = fetch(std::move(unit), kernel_hash, spec);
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

std::pair<Entry, Origin> Store::fetch(Unit unit, const std::string& kernel_hash,
                                      const std::string& spec) const {
  for (const Bundle& bundle : bundles_) {
    if (auto entry = bundle.load(kernel_hash)) return {std::move(*entry), Origin::bundle};
  }
  if (settings_.no_compile) return {fetch_without_compiling(kernel_hash, spec), Origin::disk};

  const Nvrtc& nvrtc = nvrtc_for(settings_, spec);
  const std::string key = kernel_hash + "-" + nvrtc.build_id();
  if (auto entry = disk_.load(key)) return {std::move(*entry), Origin::disk};

  const FileLock lock = disk_.lock(key);
  // Another process may have compiled it during the wait.
  if (lock.held()) {
    if (auto entry = disk_.load(key)) return {std::move(*entry), Origin::disk};
  }
  if (settings_.line_info) place_sources(unit, disk_.sources_of(key));
  Entry entry = compile(nvrtc, unit, kernel_hash, spec);
  disk_.store(entry);
  return {std::move(entry), Origin::nvrtc};
}

Entry Store::fetch_without_compiling(const std::string& kernel_hash, const std::string& spec) const {
  // Any NVRTC's build will do, since none need be installed.
  for (const DiskCache::Item& item : disk_.list()) {
    if (!item.key.starts_with(kernel_hash)) continue;
    if (auto entry = disk_.load(item.key)) return std::move(*entry);
  }
  fail<Unavailable>(
      "compiling is switched off, and no bundle has {} for {}. Add it with `kjit bundle`, built by this "
      "version of kjit. Bundles: {}",
      spec, to_string(settings_.arch), describe_bundles());
}

std::string Store::describe_bundles() const {
  std::vector<std::string> descriptions;
  descriptions.reserve(bundles_.size());
  for (const Bundle& bundle : bundles_) descriptions.push_back(bundle.describe());
  return descriptions.empty() ? "none" : join(descriptions);
}

}  // namespace kjit::jit
