#include "model/shards.hpp"

#include <algorithm>

#include "core/json_file.hpp"
#include "core/math.hpp"
#include "core/parallel.hpp"
#include "ops/element.hpp"

namespace kjit::models {
namespace {

/// Calls `visit(place in the tensor, bytes)` on all cores, for each piece of a run that `bytes` has. Places
/// count units of `size`.
void in_pieces(Region region, std::size_t first, std::size_t size, std::span<std::byte> bytes,
               const auto& visit) {
  if (region.runs == 1 || region.length == region.stride) region = {region.first, 1 << 21, 1 << 21};
  const std::size_t end = first + bytes.size() / size;
  const std::size_t first_run = first / region.length;
  parallel_for(ceil_div(end, region.length) - first_run, [&](std::size_t i) {
    const std::size_t run = first_run + i;
    const std::size_t start = std::max(first, run * region.length);
    const std::size_t length = std::min(end, (run + 1) * region.length) - start;
    visit(region.first + run * region.stride + start % region.length,
          bytes.subspan((start - first) * size, length * size));
  });
}

}  // namespace

void Patch::apply(std::size_t first, std::span<float> values) const {
  if (!replacement.empty()) std::copy_n(&replacement[first], values.size(), values.begin());
  std::vector<float> sums;
  for (std::size_t done = 0; rank > 0 && done < values.size(); done += sums.size()) {
    const std::size_t row = (first + done) / columns;
    const std::size_t column = (first + done) % columns;
    sums.assign(std::min(columns - column, values.size() - done), 0);
    for (std::size_t term = row / rows * rank; term < (row / rows + 1) * rank; ++term) {
      const float factor = of_rows[term * rows + row % rows];
      const float* line = &of_columns[term * columns + column];
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += factor * line[i];
    }
    for (std::size_t i = 0; i < sums.size(); ++i) values[done + i] += sums[i];
  }
}

Shards Shards::of_file(const fs::path& folder, const std::string& name) {
  Shards one;
  one.folder_ = folder;
  one.files_.emplace(single_name, folder / name);
  return one;
}

Shards::Shards(fs::path folder, const std::string& another) : folder_{std::move(folder)} {
  std::error_code ignored;
  if (!another.empty() && fs::exists(folder_ / another, ignored)) {
    for (const std::string& name : files_.emplace(another, folder_ / another).first->second.names())
      file_names_[name] = another;
  }
  if (fs::exists(folder_ / single_name, ignored)) {
    files_.emplace(single_name, folder_ / single_name);
    return;
  }
  if (!fs::exists(folder_ / index_name, ignored))
    fail<FileError>("{} has neither {} nor {}", quote(folder_.native()), single_name, index_name);
  with_json_file(folder_ / index_name, [&](const Json& index) {
    for (const auto& [name, shard] : index.at("weight_map").object()) {
      if (shard.string().find('/') != std::string::npos)
        fail("the shard {} is not in the folder itself", quote(shard.string()));
      file_names_[name] = shard.string();
    }
  });
  for (const auto& [name, shard] : file_names_) files_.try_emplace(shard, folder_ / shard);
}

std::vector<std::string> Shards::names() const {
  std::vector<std::string> all;
  for (const auto& [name, file] : files_) std::ranges::move(file.names(), std::back_inserter(all));
  return all;
}

bool Shards::has(const std::string& name) const {
  return std::ranges::any_of(files_, [&](const auto& file) { return file.second.has(name); });
}

const SafetensorsReader& Shards::file_of(const std::string& name) const {
  if (const auto found = file_names_.find(name); found != file_names_.end()) return files_.at(found->second);
  if (!files_.contains(single_name))
    fail<FileError>("{}: the tensor {} is missing", quote((folder_ / index_name).native()), quote(name));
  return files_.at(single_name);
}

DType Shards::float_dtype(const std::string& name) const {
  const std::optional<DType> dtype = dtype_named(tensor(name).dtype);
  if (dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f32) return *dtype;
  refuse(name, fmt::format("expected BF16, F16 or F32, got {}", quote(tensor(name).dtype)));
}

void Shards::read(const std::string& name, const Region& region, std::size_t first,
                  std::span<std::byte> bytes) const {
  if (patches_.contains(name)) {
    const std::size_t size = size_of(float_dtype(name));
    return read_as(name, {region.first / size, region.length / size, region.stride / size, region.runs},
                   float_dtype(name), first / size, bytes);
  }
  in_pieces(region, first, 1, bytes,
            [&](std::size_t place, std::span<std::byte> piece) { file_of(name).read(name, place, piece); });
}

void Shards::read_as(const std::string& name, const Region& region, DType dtype, std::size_t first,
                     std::span<std::byte> bytes) const {
  const DType stored = float_dtype(name);
  const std::size_t size = size_of(dtype);
  const auto patch = patches_.find(name);
  in_pieces(region, first, size, bytes, [&](std::size_t place, std::span<std::byte> piece) {
    if (stored == dtype && patch == patches_.end()) return file_of(name).read(name, place * size, piece);
    std::vector<float> values(piece.size() / size);
    std::vector<std::byte> raw(values.size() * size_of(stored));
    file_of(name).read(name, place * size_of(stored), raw);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(ops::read_element(stored, &raw[i * size_of(stored)]));
    if (patch != patches_.end()) patch->second.apply(place, values);
    for (std::size_t i = 0; i < values.size(); ++i) ops::write_element(dtype, values[i], &piece[i * size]);
  });
}

std::vector<double> Shards::numbers(const std::string& name, std::int64_t count) const {
  const StoredTensor& stored = tensor(name);
  const std::optional<DType> dtype = dtype_named(stored.dtype);
  if (!dtype || stored.shape.elements() != count)
    refuse(name, fmt::format("expected {} numbers, got {} {}", count, quote(stored.dtype),
                             to_string(stored.shape)));
  const auto bytes = read_all<std::byte>(name, {0, stored.bytes()});
  std::vector<double> all(count);
  for (std::size_t i = 0; i < all.size(); ++i)
    all[i] = ops::read_element(*dtype, &bytes[i * size_of(*dtype)]);
  return all;
}

void Shards::refuse(const std::string& name, std::string_view reason) const {
  file_of(name).refuse(fmt::format("tensor {}: {}", quote(name), reason));
}

}  // namespace kjit::models
