#include "jit/disk_cache.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "jit/build_id.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view entry_suffix = ".kjit";
constexpr std::size_t key_length = kernel_hash_digits + 1 + build_id_digits;

// Only a holder that is stopped, not dead, is ever waited for this long.
constexpr auto lock_patience = 120s;
constexpr auto leftover_age = 1h;

/// Calls `visit(file, key, suffix)` for each file whose name starts with a key. Others are never touched.
template <class Visit>
void for_each_file(const fs::path& folder, const Visit& visit) {
  std::error_code error;
  for (fs::directory_iterator file{folder, error}, end; !error && file != end; file.increment(error)) {
    const std::string name = file->path().filename();
    if (name.find_first_not_of("0123456789abcdef-") == key_length && name[kernel_hash_digits] == '-') {
      visit(*file, name.substr(0, key_length), name.substr(key_length));
    }
  }
}

}  // namespace

fs::path default_cache_dir() {
  if (const auto chosen = environment("KJIT_CACHE_DIR")) return *chosen;
  if (const auto base = environment("XDG_CACHE_HOME"); base && base->starts_with('/'))
    return fs::path{*base} / "kjit";
  if (const auto home = environment("HOME")) return fs::path{*home} / ".cache/kjit";
  const passwd* user = ::getpwuid(::geteuid());
  return fs::path{user != nullptr ? user->pw_dir : "/"} / ".cache/kjit";
}

std::uint64_t default_cache_bytes() {
  return blaming("KJIT_CACHE_SIZE",
                 [] { return parse_bytes(environment("KJIT_CACHE_SIZE").value_or("1G")); });
}

DiskCache::DiskCache(const fs::path& folder, std::uint64_t max_bytes)
    : folder_{fs::absolute(folder)}, max_bytes_{max_bytes} {}

fs::path DiskCache::path_of(std::string_view key) const {
  return folder_ / fmt::format("{}{}", key, entry_suffix);
}

fs::path DiskCache::sources_of(std::string_view key) const { return folder_ / fmt::format("{}.src", key); }

std::optional<Entry> DiskCache::read(const std::string& key) const {
  const auto bytes = read_file_if_present(path_of(key), max_entry_bytes);
  if (!bytes) return std::nullopt;
  Entry entry = decode(*bytes);
  if (entry.key() != key) fail("it holds the key {}", quote(entry.key()));
  return entry;
}

std::optional<Entry> DiskCache::load(const std::string& key) const {
  try {
    auto entry = read(key);
    if (entry) ::utimensat(AT_FDCWD, path_of(key).c_str(), nullptr, 0);
    return entry;
  } catch (const InvalidArgument& error) {
    log::warn("rebuilding the cache entry {}: {}", key, error.what());
    remove(key);
    return std::nullopt;
  }
}

void DiskCache::create() const { make_directories(folder_, 0700); }

FileLock DiskCache::lock(const std::string& key) const {
  try {
    create();
  } catch (const FileError& error) {
    log::debug("{}", error.what());  // `store` meets the same failure, and warns
  }
  return {folder_ / (key + ".lock"), lock_patience};
}

void DiskCache::store(const Entry& entry) const {
  try {
    create();
    write_file_atomically(path_of(entry.key()), encode(entry));
  } catch (const FileError& error) {
    if (!warned_.exchange(true)) {
      log::warn("{}. Kernels stay cached in memory only; set KJIT_CACHE_DIR to a writable folder",
                error.what());
    }
    return;
  }
  prune(max_bytes_);
}

std::vector<DiskCache::Item> DiskCache::list() const {
  std::vector<Item> items;
  for_each_file(folder_, [&](const fs::directory_entry& file, std::string key, std::string_view suffix) {
    std::error_code gone;
    if (suffix != entry_suffix) return;
    const auto bytes = file.file_size(gone);
    if (!gone) items.push_back({std::move(key), bytes, file.last_write_time(gone)});
  });
  std::ranges::sort(items, std::greater{}, &Item::last_used);
  return items;
}

std::vector<DiskCache::Item> DiskCache::prune(std::uint64_t bytes) const {
  remove_leftovers();
  std::vector<Item> removed;
  std::uint64_t total = 0;
  for (Item& item : list()) {
    total += item.bytes;
    if (total <= bytes) continue;
    remove(item.key);
    removed.push_back(std::move(item));
  }
  return removed;
}

void DiskCache::remove(std::string_view key) const {
  std::error_code ignored;
  fs::remove(path_of(key), ignored);
  fs::remove_all(sources_of(key), ignored);
}

/// What killed processes left: half-written entries and lock files.
void DiskCache::remove_leftovers() const {
  const auto cutoff = fs::file_time_type::clock::now() - leftover_age;
  for_each_file(
      folder_, [&](const fs::directory_entry& file, const std::string& /*key*/, std::string_view suffix) {
        std::error_code ignored;
        if ((suffix.ends_with(".tmp") || suffix == ".lock") && file.last_write_time(ignored) < cutoff) {
          fs::remove(file.path(), ignored);
        }
      });
}

}  // namespace kjit::jit
