#include "jit/tuning_store.hpp"

#include <algorithm>

#include "core/log.hpp"
#include "core/versioned_json.hpp"

namespace kjit::jit {
namespace {

constexpr JsonFormat tuning_format{"kjit-tuning", 1};

std::string file_name(std::string_view gpu_model) {
  std::string name = lowercase(trim(gpu_model));
  std::ranges::replace_if(
      name, [](char c) { return (c < 'a' || c > 'z') && (c < '0' || c > '9'); }, '-');
  return name + ".json";
}

}  // namespace

TuningStore::TuningStore(const fs::path& folder, Arch arch, std::optional<std::string> gpu_model)
    : folder_{fs::absolute(folder) / to_string(arch)}, gpu_model_{std::move(gpu_model)} {}

bool TuningStore::empty() const {
  std::error_code ignored;
  return !fs::exists(folder_, ignored);
}

fs::path TuningStore::file_for(const std::string& spec_id) const {
  if (gpu_model_) return folder_ / spec_id / file_name(*gpu_model_);
  std::vector<fs::path> files;
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator{folder_ / spec_id, absent}) {
    if (file.extension() == ".json") files.push_back(file);
  }
  if (files.size() > 1) {
    log::warn("{} has tuning for several GPU models, so none is used; name one with --gpu-model or gpu_model",
              quote((folder_ / spec_id).native()));
  }
  return files.size() == 1 ? files[0] : fs::path{};
}

std::optional<Json> TuningStore::find(const std::string& spec_id) const {
  const fs::path file = file_for(spec_id);
  try {
    if (const auto text = read_file_if_present(file, Json::max_file_bytes))
      return tuning_format.read(*text).at("tuning");
  } catch (const InvalidArgument& error) {
    log::warn("the tuning in {} is not used: {}", quote(file.native()), error.what());
  }
  return std::nullopt;
}

fs::path TuningStore::save(const std::string& spec_id, Json::Object record) const {
  record.emplace(record.begin(), "gpu_model", gpu_model_.value());
  fs::path file = file_for(spec_id);
  make_directories(file.parent_path(), 0700);
  write_file_atomically(file, tuning_format.write(std::move(record)));
  return file;
}

}  // namespace kjit::jit
