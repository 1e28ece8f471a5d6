#include "models/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <set>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/json_file.hpp"
#include "core/log.hpp"
#include "core/math.hpp"
#include "core/parallel.hpp"
#include "ops/element.hpp"

namespace kjit::models {
namespace {

constexpr const char* single_name = "model.safetensors";
constexpr const char* index_name = "model.safetensors.index.json";
constexpr std::string_view text_prefix = "model.";
constexpr std::size_t piece_elements = 1 << 20;

void warn_of(std::string_view what, std::span<const std::string> names) {
  const auto shown = names.first(std::min<std::size_t>(names.size(), 12));
  if (shown.empty()) return;
  log::warn("these {} are not used, as they are not by transformers: {}{}", what, join(shown),
            shown.size() < names.size() ? fmt::format(" and {} more", names.size() - shown.size()) : "");
}

bool is_of_no_text_model(std::string_view name) {
  if (name.starts_with(text_prefix)) name.remove_prefix(text_prefix.size());
  constexpr std::array others{"mtp.", "visual.", "vision_tower.", "multi_modal_projector."};
  return std::ranges::any_of(others, [&](const char* other) { return name.starts_with(other); }) ||
         name.ends_with("rotary_emb.inv_freq");
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder) : folder_{folder}, config_{ModelConfig::load(folder)} {
  if (std::error_code ignored; fs::exists(folder / "adapter_config.json", ignored))
    fail("{} holds an adapter, which is not supported: merge it into the weights", quote(folder.native()));
  open_shards();
  choose_names();
  for_each_part([&](const std::string& name, const Dims& shape) {
    const SafetensorsReader& shard = shard_of(name);
    dtype_of(name);
    shard.require({name, shard.tensor(name).dtype, shape});
  });
}

void Checkpoint::choose_names() {
  prefix_ = text_prefix;
  for (const std::string nested : {"language_model.model.", "model.language_model."}) {
    if (has(nested + "embed_tokens.weight") || has(nested + "norm.weight")) prefix_ = nested;
  }
  table_name_ = prefix_ + "embed_tokens.weight";
  head_name_ = has("language_model.lm_head.weight") ? "language_model.lm_head.weight" : "lm_head.weight";
  if (!config_.is_tied() || !has(head_name_)) return;
  // As in transformers, either name serves a tied pair, and a stored head that differs wins over the config.
  if (!has(table_name_)) {
    table_name_ = head_name_;
  } else if (!same_tensors(head_name_, table_name_)) {
    config_.tie(false);
  }
}

std::string Checkpoint::stored_name(const Source::Part& part) const {
  if (part.name == config_.lookup.table->parts[0].name) return table_name_;
  return part.name.starts_with(text_prefix) ? prefix_ + part.name.substr(text_prefix.size()) : head_name_;
}

void Checkpoint::for_each_part(const std::function<void(const std::string&, const Dims&)>& visit) const {
  for (const Weight& weight : config_.weights()) {
    for (const Source::Part& part : weight->parts) visit(stored_name(part), part.shape);
  }
}

bool Checkpoint::same_tensors(const std::string& a, const std::string& b) const {
  const Dims shape = shard_of(a).tensor(a).shape;
  if (shape != shard_of(b).tensor(b).shape) return false;
  const DType dtype = dtype_of(a) == dtype_of(b) ? dtype_of(a) : DType::f32;
  const auto elements = static_cast<std::size_t>(shape.elements());
  std::atomic<bool> same = true;
  parallel_for(ceil_div(elements, piece_elements), [&](std::size_t piece) {
    const auto bytes_of = [&](const std::string& name) {
      const std::size_t first = piece * piece_elements;
      std::vector<std::byte> bytes(std::min(piece_elements, elements - first) * size_of(dtype));
      read_part(name, dtype, first, bytes);
      return bytes;
    };
    if (same && bytes_of(a) != bytes_of(b)) same = false;
  });
  return same;
}

void Checkpoint::warn_of_unused() const {
  std::set<std::string> taken{head_name_};
  for_each_part([&](const std::string& name, const Dims& /*shape*/) { taken.insert(name); });
  std::vector<std::string> tensors;
  for (const auto& [file, shard] : shards_) {
    for (const std::string& name : shard.names()) {
      if (!is_of_no_text_model(name) && !taken.contains(name)) tensors.push_back(quote(name));
    }
  }
  warn_of("keys of config.json", config_.unused);
  warn_of("stored tensors", tensors);
}

void Checkpoint::open_shards() {
  std::error_code ignored;
  if (fs::exists(folder_ / single_name, ignored)) {
    shards_.emplace(single_name, folder_ / single_name);
    return;
  }
  if (!fs::exists(folder_ / index_name, ignored))
    fail<FileError>("{} has neither {} nor {}", quote(folder_.native()), single_name, index_name);
  with_json_file(folder_ / index_name, [&](const Json& index) {
    for (const auto& [tensor, shard] : index.at("weight_map").object()) {
      if (shard.string().find('/') != std::string::npos)
        fail("the shard {} is not in the folder itself", quote(shard.string()));
      shard_names_[tensor] = shard.string();
    }
  });
  for (const auto& [tensor, shard] : shard_names_) shards_.try_emplace(shard, folder_ / shard);
}

bool Checkpoint::has(const std::string& name) const {
  return std::ranges::any_of(shards_, [&](const auto& shard) { return shard.second.has(name); });
}

const SafetensorsReader& Checkpoint::shard_of(const std::string& name) const {
  if (const auto found = shard_names_.find(name); found != shard_names_.end())
    return shards_.at(found->second);
  if (!shards_.contains(single_name))
    fail<FileError>("{}: the tensor {} is missing", quote((folder_ / index_name).native()), quote(name));
  return shards_.at(single_name);
}

DType Checkpoint::dtype_of(const std::string& name) const {
  const std::string& stored = shard_of(name).tensor(name).dtype;
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    if (lowercase(stored) == to_string(dtype)) return dtype;
  }
  shard_of(name).refuse(
      fmt::format("tensor {}: expected BF16, F16 or F32, got {}", quote(name), quote(stored)));
}

void Checkpoint::read_part(const std::string& name, DType dtype, std::size_t first,
                           std::span<std::byte> bytes) const {
  const DType stored = dtype_of(name);
  const std::size_t size = size_of(dtype);
  const std::size_t count = bytes.size() / size;
  parallel_for(ceil_div(count, piece_elements), [&](std::size_t piece) {
    const std::size_t start = piece * piece_elements;
    const std::size_t length = std::min(piece_elements, count - start);
    const std::span own = bytes.subspan(start * size, length * size);
    std::vector<std::byte> raw(stored == dtype ? 0 : length * size_of(stored));
    shard_of(name).read(name, (first + start) * size_of(stored), stored == dtype ? own : raw);
    for (std::size_t i = 0; stored != dtype && i < length; ++i)
      ops::write_element(dtype, ops::read_element(stored, &raw[i * size_of(stored)]), &own[i * size]);
  });
}

void Checkpoint::read(const Source& source, DType dtype, std::size_t first,
                      std::span<std::byte> bytes) const {
  const std::size_t size = size_of(dtype);
  if (source.transposed) {
    std::vector<std::byte> stored(source.shape.elements() * size);
    read_part(stored_name(source.parts[0]), dtype, 0, stored);
    for (std::size_t i = first; i < first + bytes.size() / size; ++i)
      std::memcpy(&bytes[(i - first) * size],
                  &stored[(i % source.shape[1] * source.shape[0] + i / source.shape[1]) * size], size);
    return;
  }
  for (const Source::Part& part : source.parts) {
    const auto elements = static_cast<std::size_t>(part.shape.elements());
    const std::size_t skipped = std::min(first, elements);
    const std::size_t taken = std::min((elements - skipped) * size, bytes.size());
    read_part(stored_name(part), dtype, skipped, bytes.first(taken));
    bytes = bytes.subspan(taken);
    first -= skipped;
  }
  std::ranges::fill(bytes, std::byte{0});
}

std::string Checkpoint::hash() const {
  Hasher hasher;
  std::string piece;
  for_each_part([&](const std::string& name, const Dims& shape) {
    const SafetensorsReader& shard = shard_of(name);
    const std::uint64_t bytes = shard.tensor(name).bytes();
    hasher.add(shard.tensor(name).dtype).add(to_string(shape));
    for (std::uint64_t offset = 0; offset < bytes; offset += piece.size()) {
      piece.resize(std::min<std::uint64_t>(piece_elements, bytes - offset));
      shard.read(name, offset, std::as_writable_bytes(std::span{piece}));
      hasher.add(piece);
    }
  });
  return hasher.hex();
}

}  // namespace kjit::models
