// A Hugging Face folder: its config, and the tensors that that names.
#pragma once

#include "model/config.hpp"
#include "model/formats/stored_matrix.hpp"

namespace kjit::models {

/// Whether a tensor is of images or of multi-token prediction, says again what the config does, or has an FP8
/// cache's scales.
bool is_of_no_use(std::string_view name, const ModelConfig& config);

class Checkpoint {
 public:
  /// Reads little but the headers, and checks every tensor that the model takes.
  explicit Checkpoint(const fs::path& folder);

  /// Tensors alone, with no model, for parts that have their stored names.
  Checkpoint(std::shared_ptr<const Shards> files, std::shared_ptr<const Scheme> scheme);

  /// Notes a quantised part's tensors, for `matrix`.
  std::optional<Packing> find_packing(const Source::Part& part);

  /// Throws unless each weight that is stored plain has its tensors.
  void require(const std::vector<Weight>& weights) const;
  std::vector<std::string> tensors_of(const std::vector<Weight>& weights) const;

  /// From here on it is one rank's share. Throws, naming what cannot be split.
  void keep_share(const Ranks& ranks);

  const ModelConfig& config() const { return config_; }
  const Shards& files() const { return *files_; }

  std::string stored_name(const Source::Part& part) const;

  /// The part itself, or the fused tensor that holds it in this checkpoint.
  const Source::Part& holder_of(const Source::Part& part) const;

  std::string own_table_name() const;

  /// For a part of a packed weight.
  StoredMatrix matrix(const Source::Part& part) const { return matrices_.at(part.name).share_of(part); }

  /// A plain weight's elements from `first` on, as `dtype`.
  void read(const Source& source, DType dtype, std::size_t first, std::span<std::byte> bytes) const;

  /// Any weight.
  std::vector<float> read_floats(const Source& source) const;

  /// SHA-256 of the tensors that the model takes, however they are sharded.
  std::string hash() const;

  /// Logs the config's keys and the stored tensors that the model does not take.
  void warn_of_unused(const ModelConfig& config) const;

 private:
  void choose_names();
  std::map<std::string, Patch> patches_from(const fs::path& folder);
  void choose_cache_formats();

  /// Throws for one of a quantised module.
  void find_unused();

  void read_part(const Source::Part& part, DType dtype, std::size_t first, std::span<std::byte> bytes) const;
  void read_parts(const Source& source, DType dtype, std::size_t first, std::span<std::byte> bytes) const;
  bool same_tensors(const std::string& a, const std::string& b) const;

  ModelConfig config_;
  ModelConfig unpacked_;
  std::shared_ptr<const Shards> files_;
  std::string prefix_;  // in place of "model."
  std::string table_name_;
  std::string head_name_;
  std::map<std::string, StoredMatrix> matrices_;  // by part
  std::vector<std::string> unused_;               // quoted for a warning
};

}  // namespace kjit::models
