#include "jit/bundle.hpp"

#include <algorithm>
#include <set>

#include <kjit/core/version.hpp>

#include "core/access.hpp"
#include "core/file_lock.hpp"
#include "core/hash.hpp"
#include "core/versioned_json.hpp"
#include "jit/unit.hpp"

namespace kjit::jit {
namespace {

constexpr JsonFormat bundle_format{"kjit-bundle", 1};
constexpr std::string_view index_name = "bundle.json";

fs::path entry_path(const fs::path& folder, const std::string& kernel_hash) {
  return folder / (kernel_hash + ".kjit");
}

void write_read_only(const fs::path& path, std::string_view bytes) {
  write_file_atomically(path, bytes);
  fs::permissions(path, fs::perms::owner_read | fs::perms::group_read | fs::perms::others_read);
}

std::string index_of(const std::vector<BundleItem>& items) {
  Json::Array kernels;
  for (const auto& [arch, kernel_hash, spec, tuning, spec_id] : items) {
    kernels.emplace_back(Json::Object{{"arch", to_string(arch)},
                                      {"kernel_hash", kernel_hash},
                                      {"spec", spec},
                                      {"tuning", tuning},
                                      {"spec_id", spec_id}});
  }
  return bundle_format.write(
      {{"kjit", version()}, {"checksum", checksum(Json{kernels}.dump())}, {"kernels", kernels}});
}

bool is_entry(const std::string& name) {
  return name.find_first_not_of("0123456789abcdef") == kernel_hash_digits &&
         name.substr(kernel_hash_digits).starts_with(".kjit");
}

/// With what a killed writer leaves.
bool belongs(const std::string& name) { return name.starts_with(index_name) || is_entry(name); }

/// Removes the entries that are none of `items`.
void keep_only(const fs::path& folder, const std::vector<BundleItem>& items) {
  std::set<fs::path> kept;
  for (const BundleItem& item : items) kept.insert(entry_path(folder, item.kernel_hash));
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator{folder, ignored}) {
    if (is_entry(file.filename()) && !kept.contains(file)) fs::remove(file, ignored);
  }
}

}  // namespace

Bundle::Bundle(const fs::path& folder) : folder_{fs::absolute(folder)} {
  const auto text = read_file_if_present(folder_ / index_name, Json::max_file_bytes);
  if (!text) fail("{} is no bundle: it has no {}", quote(folder_.native()), index_name);
  blaming(fmt::format("the bundle {} cannot be used: {}", quote(folder_.native()), index_name), [&] {
    const Json index = bundle_format.read(*text);
    if (index.at("checksum").string() != checksum(index.at("kernels").dump()))
      fail("it is damaged: its checksum does not match");
    made_by_ = index.at("kjit").string();
    for (const Json& item : index.at("kernels").array()) {
      items_.push_back({parse_arch(item.at("arch").string()), item.at("kernel_hash").string(),
                        item.at("spec"), item.at("tuning"), item.at("spec_id").string()});
    }
  });
}

void Bundle::require_replaceable(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder, error)) return;
  if (!fs::is_directory(folder, error)) fail("{} exists and is no folder", quote(folder.native()));
  for (const fs::path& file : fs::directory_iterator{folder, error}) {
    if (!belongs(file.filename()) && file.filename() != "lost+found") {
      fail("{} holds {}, which is no part of a bundle; choose an empty folder", quote(folder.native()),
           quote(file.filename().native()));
    }
  }
}

void Bundle::write(const fs::path& folder, const std::vector<BundleItem>& items,
                   const std::vector<Binary>& binaries) {
  require_replaceable(folder);
  const std::string index = index_of(items);
  if (index.size() > Json::max_file_bytes)
    fail("a bundle's index may take {}; split the bundle", format_bytes(Json::max_file_bytes));
  // The folder itself stays, since it may be a mount point or someone's working directory. Entries are named
  // by their contents, so the old bundle is whole until the index is replaced.
  std::vector<fs::path> added;
  try {
    make_directories(folder);
    const FileLock writers{folder / (std::string{index_name} + ".lock"), std::chrono::minutes{1}};
    for (const Binary& binary : binaries) {
      const fs::path entry = entry_path(folder, state_of(binary).kernel_hash);
      if (!fs::exists(entry)) added.push_back(entry);
      write_read_only(entry, encode(state_of(binary)));
    }
    write_read_only(folder / index_name, index);
    keep_only(folder, items);
  } catch (const std::exception& error) {
    std::error_code ignored;
    for (const fs::path& entry : added) fs::remove(entry, ignored);
    fail<FileError>("cannot write the bundle {}: {}", quote(folder.native()), error.what());
  }
}

bool Bundle::holds(Arch arch) const {
  return std::ranges::find(items_, arch, &BundleItem::arch) != items_.end();
}

const Json* Bundle::tuning_for(const std::string& spec_id, Arch arch) const {
  const auto item = std::ranges::find_if(
      items_, [&](const BundleItem& i) { return i.arch == arch && i.spec_id == spec_id; });
  return item == items_.end() ? nullptr : &item->tuning;
}

std::optional<Entry> Bundle::load(const std::string& kernel_hash) const {
  if (std::ranges::find(items_, kernel_hash, &BundleItem::kernel_hash) == items_.end()) return std::nullopt;
  try {
    Entry entry = decode(read_file(entry_path(folder_, kernel_hash), max_entry_bytes));
    if (entry.kernel_hash != kernel_hash) fail("it holds another kernel");
    return entry;
  } catch (const InvalidArgument& error) {
    fail("the bundle {} is damaged: {}.kjit: {}; copy or build it again", quote(folder_.native()),
         kernel_hash, error.what());
  }
}

std::string Bundle::describe() const {
  std::set<std::string_view> targets;
  for (const BundleItem& item : items_) targets.insert(to_string(item.arch));
  return fmt::format("{} (for {}, by kjit {})", quote(folder_.native()), join(targets), quote(made_by_));
}

}  // namespace kjit::jit
