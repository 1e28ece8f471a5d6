#include "jit/store.hpp"

#include <algorithm>

#include "core/access.hpp"
#include "core/fail.hpp"
#include "core/fork_delay.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "jit/line_info.hpp"
#include "jit/outside_headers.hpp"
#include "jit/parts.hpp"
#include "jit/profiler_range.hpp"
#include "jit/snapshot.hpp"

namespace kjit::jit {
namespace {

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
  const CompletedUnit plain{std::move(unit), nvrtc.path()};
  const auto key_of = [&](const CompletedUnit& whole) {
    return kernel_hash + "-" + whole.compiler_id(nvrtc.build_id());
  };
  const std::string key = key_of(plain);
  const auto load = [&] {
    std::optional<Entry> entry = disk_.load(key);
    return entry ? std::move(entry) : disk_.load(key_of(plain.with_prelude()));
  };
  if (auto entry = load()) return {std::move(*entry), Origin::disk};

  const FileLock lock = disk_.lock(key);
  // Another process may have compiled it during the wait.
  if (auto entry = lock.held() ? load() : std::nullopt) return {std::move(*entry), Origin::disk};
  try {
    return {compile(nvrtc, plain, kernel_hash, spec), Origin::nvrtc};
  } catch (const CompileError& error) {
    if (!CompletedUnit::prelude_mends(error.what())) throw;
  }
  return {compile(nvrtc, plain.with_prelude(), kernel_hash, spec), Origin::nvrtc};
}

Entry Store::compile(const Nvrtc& nvrtc, CompletedUnit whole, const std::string& kernel_hash,
                     const std::string& spec) const {
  const ProfilerRange range{"kjit compile " + spec};
  const Stopwatch stopwatch;
  const std::string compiler_id = whole.compiler_id(nvrtc.build_id());
  if (settings_.line_info) place_sources(whole.unit, disk_.sources_of(kernel_hash + "-" + compiler_id));
  Entry entry;
  try {
    entry = whole.unit.by_name ? compile_in_parts(nvrtc, whole.unit)
                               : compile_in_parts(nvrtc, Snapshot{whole.unit}.unit());
  } catch (const CompileError& error) {
    fail<CompileError>("{}{}", error.what(), whole.remedy_for(error.what()));
  }
  entry.kernel_hash = kernel_hash;
  entry.nvrtc_build = compiler_id;
  entry.spec = spec;
  entry.source = whole.listing();
  log::info("compiled {} for {} in {:.0f} ms: {}", entry.key(), to_string(entry.arch),
            stopwatch.milliseconds(), spec);
  disk_.store(entry);
  return entry;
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
