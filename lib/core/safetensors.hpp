// The safetensors container: 8 bytes of length, a JSON header, and then the tensors' bytes.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include <kjit/core/tensor.hpp>

#include "core/files.hpp"

namespace kjit {

struct StoredTensor {
  std::string name;
  std::string dtype;  // as the file spells it, such as F32
  Dims shape;

  /// Throws for a dtype of unknown size.
  std::uint64_t bytes() const;
};

/// From a file's spelling of a dtype, and to it.
std::optional<DType> dtype_named(std::string_view stored);
std::string stored_name_of(DType dtype);

using Metadata = std::map<std::string, std::string, std::less<>>;

/// Opening reads the header alone, and checks that every tensor lies within the file. Errors name the file.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(fs::path path);

  /// Throws unless the metadata names this format, in a version from 1 to `newest`.
  void require_format(std::string_view format, int newest) const;

  const std::string& text(std::string_view key) const;
  std::int64_t integer(std::string_view key, std::int64_t least, std::int64_t most) const;

  std::vector<std::string> names() const;
  bool has(std::string_view name) const { return entries_.contains(name); }
  const StoredTensor& tensor(std::string_view name) const { return entry(name).tensor; }

  /// Throws unless the file has this tensor, with this dtype and shape.
  void require(const StoredTensor& expected) const;

  /// Part of a tensor, from its byte `offset` on.
  void read(std::string_view name, std::uint64_t offset, std::span<std::byte> bytes) const;

  /// Throws a FileError that names the file.
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  struct Entry {
    StoredTensor tensor;
    std::uint64_t start;
  };

  void parse_header(std::string_view header, std::uint64_t data_start, std::uint64_t data_bytes);
  const Entry& entry(std::string_view name) const;

  fs::path path_;
  FileDescriptor file_;
  Metadata metadata_;
  std::map<std::string, Entry, std::less<>> entries_;
};

using ByteSink = std::function<void(std::span<const std::byte>)>;

/// `write_data` must give its sink the tensors' bytes, in order. The file replaces any old one only when all
/// of it is on the disk.
void write_safetensors(const fs::path& path, const Metadata& metadata,
                       const std::vector<StoredTensor>& tensors,
                       const std::function<void(const ByteSink&)>& write_data);

}  // namespace kjit
