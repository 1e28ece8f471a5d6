#include "ops/gram/gram_file.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "ops/gram/gram.hpp"

namespace kjit::ops {
namespace {

constexpr const char* format = "kjit-gram";
constexpr int version = 1;
constexpr const char* tensor_name = "packed";

StoredTensor packed_tensor(int columns) { return {tensor_name, "F32", {packed_elements(columns)}}; }

}  // namespace

void GramFile::write(const fs::path& path, int columns, std::int64_t rows,
                     const std::function<void(const ByteSink&)>& write_packed) {
  const Metadata metadata{{"format", format},
                          {"version", std::to_string(version)},
                          {"columns", std::to_string(columns)},
                          {"rows", std::to_string(rows)}};
  write_safetensors(path, metadata, {packed_tensor(columns)}, write_packed);
}

GramFile::GramFile(const fs::path& path) : file_{path} {
  file_.require_format(format, version);
  columns_ = static_cast<int>(file_.integer("columns", 1, max_features));
  rows_ = file_.integer("rows", 0, max_gram_rows);
  file_.require(packed_tensor(columns_));
}

void GramFile::read(std::size_t first, std::span<float> elements) const {
  file_.read(tensor_name, first * sizeof(float), std::as_writable_bytes(elements));
  const auto bad = std::ranges::find_if_not(elements, [](float value) { return std::isfinite(value); });
  if (bad != elements.end())
    file_.refuse(fmt::format("element {} of H is not finite", first + (bad - elements.begin())));
}

}  // namespace kjit::ops
