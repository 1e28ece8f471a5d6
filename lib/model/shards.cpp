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
  in_pieces(region, first, 1, bytes,
            [&](std::size_t place, std::span<std::byte> piece) { file_of(name).read(name, place, piece); });
}

void Shards::read_as(const std::string& name, const Region& region, DType dtype, std::size_t first,
                     std::span<std::byte> bytes) const {
  const DType stored = float_dtype(name);
  const std::size_t size = size_of(dtype);
  in_pieces(region, first, size, bytes, [&](std::size_t place, std::span<std::byte> piece) {
    if (stored == dtype) return file_of(name).read(name, place * size, piece);
    std::vector<std::byte> raw(piece.size() / size * size_of(stored));
    file_of(name).read(name, place * size_of(stored), raw);
    for (std::size_t i = 0; i < piece.size() / size; ++i)
      ops::write_element(dtype, ops::read_element(stored, &raw[i * size_of(stored)]), &piece[i * size]);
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
