// A saved GramAccumulator. docs/formats.md describes the file.
#pragma once

#include "core/safetensors.hpp"

namespace kjit::ops {

class GramFile {
 public:
  /// `write_packed` gives its sink the packed triangle.
  static void write(const fs::path& path, int columns, std::int64_t rows,
                    const std::function<void(const ByteSink&)>& write_packed);

  explicit GramFile(const fs::path& path);

  int columns() const noexcept { return columns_; }
  std::int64_t rows() const noexcept { return rows_; }

  /// Elements of the packed triangle from `first` on. Throws unless they are finite.
  void read(std::size_t first, std::span<float> elements) const;

 private:
  SafetensorsReader file_;
  int columns_;
  std::int64_t rows_;
};

}  // namespace kjit::ops
