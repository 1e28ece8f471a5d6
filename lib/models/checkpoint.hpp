// A Hugging Face folder: its config, and its safetensors, single or sharded.
#pragma once

#include <map>

#include "core/safetensors.hpp"
#include "models/config.hpp"

namespace kjit::models {

class Checkpoint {
 public:
  /// Reads the headers alone, and checks every tensor that the model takes.
  explicit Checkpoint(const fs::path& folder);

  const ModelConfig& config() const { return config_; }

  /// A weight's elements from `first` on, as `dtype`.
  void read(const Source& source, DType dtype, std::size_t first, std::span<std::byte> bytes) const;

  /// SHA-256 of the tensors that the model takes, however they are sharded.
  std::string hash() const;

  /// Logs the config's keys and the stored tensors that the model does not take.
  void warn_of_unused() const;

 private:
  void open_shards();
  void choose_names();
  std::string stored_name(const Source::Part& part) const;
  void for_each_part(const std::function<void(const std::string& name, const Dims& shape)>& visit) const;
  bool same_tensors(const std::string& a, const std::string& b) const;
  bool has(const std::string& name) const;
  const SafetensorsReader& shard_of(const std::string& name) const;
  DType dtype_of(const std::string& name) const;
  void read_part(const std::string& name, DType dtype, std::size_t first, std::span<std::byte> bytes) const;

  fs::path folder_;
  ModelConfig config_;
  std::map<std::string, SafetensorsReader> shards_;
  std::map<std::string, std::string> shard_names_;  // by tensor, if there is an index
  std::string prefix_;                              // in place of "model."
  std::string table_name_;
  std::string head_name_;
};

}  // namespace kjit::models
