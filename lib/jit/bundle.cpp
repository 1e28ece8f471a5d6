#include "jit/bundle.hpp"

#include <algorithm>
#include <set>

#include <kjit/core/version.hpp>

#include "core/access.hpp"
#include "core/hash.hpp"
#include "core/versioned_json.hpp"

namespace kjit::jit {
namespace {

constexpr JsonFormat format{"kjit-bundle", 1};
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
  return format.write(
      {{"kjit", version()}, {"checksum", checksum(Json{kernels}.dump())}, {"kernels", kernels}});
}

/// Moves `fresh` to `folder`. What was there is removed only once that has worked.
void replace_folder(const fs::path& folder, const fs::path& fresh) {
  std::error_code not_empty;
  fs::rename(fresh, folder, not_empty);
  if (!not_empty) return;
  const fs::path old = temporary_name(folder);
  fs::rename(folder, old);
  fs::rename(fresh, folder);
  fs::remove_all(old);
}

}  // namespace

Bundle::Bundle(const fs::path& folder) : folder_{fs::absolute(folder)} {
  const auto text = read_file_if_present(folder_ / index_name, Json::max_file_bytes);
  if (!text) fail("{} is no bundle: it has no {}", quote(folder_.native()), index_name);
  blaming(fmt::format("the bundle {} cannot be used: {}", quote(folder_.native()), index_name), [&] {
    const Json index = format.read(*text);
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
  const bool has_index = fs::exists(folder / index_name, error);
  for (const fs::path& file : fs::directory_iterator{folder, error}) {
    if (!has_index || (file.filename() != index_name && file.extension() != ".kjit")) {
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
  fs::path fresh;
  try {
    fs::path target = fs::weakly_canonical(fs::absolute(folder));
    if (!target.has_filename()) target = target.parent_path();
    fresh = temporary_name(target);
    make_directories(fresh);
    for (const Binary& binary : binaries) {
      write_read_only(entry_path(fresh, state_of(binary).kernel_hash), encode(state_of(binary)));
    }
    write_read_only(fresh / index_name, index);
    replace_folder(target, fresh);
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(fresh, ignored);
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
