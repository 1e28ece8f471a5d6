#pragma once

#include <optional>
#include <string>

#include <kjit/core/arch.hpp>

#include "core/files.hpp"
#include "core/json.hpp"

namespace kjit::jit {

/// The tuner's results for one target: a file for each spec and GPU model.
class TuningStore {
 public:
  /// With no `gpu_model`, a spec's tuning is used if just one model has any.
  TuningStore(const fs::path& folder, Arch arch, std::optional<std::string> gpu_model);

  bool empty() const;

  /// A file that cannot be read gives a warning, and counts as missing.
  std::optional<Json> find(const std::string& spec_id) const;

  /// `record` holds "tuning" and whatever explains it. Returns the file's path.
  fs::path save(const std::string& spec_id, Json::Object record) const;

 private:
  fs::path file_for(const std::string& spec_id) const;

  fs::path folder_;
  std::optional<std::string> gpu_model_;
};

}  // namespace kjit::jit
