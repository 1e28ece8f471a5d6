#include <fmt/core.h>

#include "cli/commands.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "jit/disk_cache.hpp"

namespace kjit::cli {
namespace {

jit::DiskCache open_cache() { return {jit::default_cache_dir(), jit::default_cache_bytes()}; }

/// An entry as it was found: whole, or with the reason why not.
struct Reading {
  jit::DiskCache::Item item;
  std::string arch{};
  std::string spec{};
  std::string damage{};
};

std::vector<Reading> read_all(const jit::DiskCache& cache) {
  std::vector<Reading> readings;
  for (const auto& item : cache.list()) {
    try {
      if (const auto entry = cache.read(item.key))
        readings.push_back({item, std::string{to_string(entry->arch)}, entry->spec});
    } catch (const InvalidArgument& error) {
      readings.push_back({.item = item, .damage = error.what()});
    }
  }
  return readings;
}

}  // namespace

Status cache_ls(const Options& options) {
  const jit::DiskCache cache = open_cache();
  Json::Array rows;
  std::uint64_t total = 0;
  for (const auto& [item, arch, spec, damage] : read_all(cache)) {
    total += item.bytes;
    rows.emplace_back(Json::Object{{"key", item.key},
                                   {"bytes", item.bytes},
                                   {"arch", arch},
                                   {"spec", spec},
                                   {"damaged", !damage.empty()}});
    if (!options.json) {
      fmt::print("{}  {:>9}  {:<6}  {}\n", item.key, format_bytes(item.bytes), arch,
                 damage.empty() ? spec : "damaged: " + damage);
    }
  }
  if (options.json) {
    fmt::print("{}\n", Json{rows}.dump(true));
  } else {
    fmt::print("{} entries, {} of {}\n", rows.size(), format_bytes(total), format_bytes(cache.max_bytes()));
  }
  return success;
}

Status cache_verify(const Options& /*options*/) {
  const auto readings = read_all(open_cache());
  int damaged = 0;
  for (const Reading& reading : readings) {
    if (reading.damage.empty()) continue;
    ++damaged;
    fmt::print("{} is damaged: {}\n", reading.item.key, reading.damage);
  }
  fmt::print("{} entries, {} damaged{}\n", readings.size(), damaged,
             damaged == 0 ? "" : "; they are rebuilt on use, and `kjit cache prune` removes them");
  return damaged == 0 ? success : failed;
}

Status cache_prune(const Options& options) {
  const jit::DiskCache cache = open_cache();
  const std::uint64_t limit = options.max_size.empty()
                                  ? cache.max_bytes()
                                  : blaming("--max-size", [&] { return parse_bytes(options.max_size); });
  const auto before = read_all(cache);
  for (const Reading& reading : before) {
    if (!reading.damage.empty()) cache.remove(reading.item.key);
  }
  cache.prune(limit);
  const auto kept = std::ssize(cache.list());
  fmt::print("removed {} entries, kept {}\n", std::max<std::ptrdiff_t>(std::ssize(before) - kept, 0), kept);
  return success;
}

Status cache_path(const Options& /*options*/) {
  fmt::print("{}\n", open_cache().folder().native());
  return success;
}

}  // namespace kjit::cli
