// A folder's safetensors, single or sharded, as one set of tensors. Errors name the file and the tensor.
#pragma once

#include "core/safetensors.hpp"

namespace kjit::models {

/// Evenly spaced runs of a tensor's bytes or elements, which are read as if they lay end to end.
struct Region {
  std::size_t size() const { return runs * length; }

  std::size_t first = 0;
  std::size_t length = 0;
  std::size_t stride = 0;
  std::size_t runs = 1;
};

/// What an adapter does to a tensor: it takes its place, or adds a product of low rank to each of its
/// matrices, or both.
struct Patch {
  /// To a run of the elements.
  void apply(std::size_t first, std::span<float> values) const;

  std::vector<float> replacement;
  std::size_t rank = 0;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::vector<float> of_rows;     // [matrices, rank, rows]
  std::vector<float> of_columns;  // [matrices, rank, columns]
};

class Shards {
 public:
  static constexpr const char* single_name = "model.safetensors";
  static constexpr const char* index_name = "model.safetensors.index.json";

  /// Reads the headers alone. The folder may have `another` file, which its index need not name.
  explicit Shards(fs::path folder, const std::string& another = "");

  static Shards of_file(const fs::path& folder, const std::string& name);

  /// From here on, reading gives these tensors as they are changed.
  void patch(std::map<std::string, Patch> patches) { patches_ = std::move(patches); }

  std::vector<std::string> names() const;
  bool has(const std::string& name) const;
  bool has_file(const std::string& name) const { return files_.contains(name); }
  const StoredTensor& tensor(const std::string& name) const { return file_of(name).tensor(name); }
  const SafetensorsReader& file_of(const std::string& name) const;

  /// Throws unless it is one of the three.
  DType float_dtype(const std::string& name) const;

  /// As they are, from the region's byte `first` on. An empty region is the whole tensor.
  void read(const std::string& name, const Region& region, std::size_t first,
            std::span<std::byte> bytes) const;

  /// From its element `first` on, as `dtype`.
  void read_as(const std::string& name, const Region& region, DType dtype, std::size_t first,
               std::span<std::byte> bytes) const;

  /// All of a region, padded with zeros to whole elements of T.
  template <class T>
  std::vector<T> read_all(const std::string& name, const Region& region) const {
    const std::size_t bytes = region.size();
    std::vector<T> values((bytes + sizeof(T) - 1) / sizeof(T));
    read(name, region, 0, std::as_writable_bytes(std::span{values}).first(bytes));
    return values;
  }

  /// A small tensor of so many, in any dtype.
  std::vector<double> numbers(const std::string& name, std::int64_t count) const;

  [[noreturn]] void refuse(const std::string& name, std::string_view reason) const;

 private:
  Shards() = default;

  fs::path folder_;
  std::map<std::string, SafetensorsReader> files_;
  std::map<std::string, std::string> file_names_;  // by tensor, if there is an index
  std::map<std::string, Patch> patches_;
};

}  // namespace kjit::models
