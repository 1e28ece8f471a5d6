#include "model/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <set>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"
#include "core/math.hpp"
#include "core/parallel.hpp"
#include "core/text.hpp"
#include "model/adapter.hpp"
#include "model/cache_format.hpp"
#include "model/formats/scheme.hpp"
#include "model/tensor_parallel/split.hpp"

namespace kjit::models {
namespace {

constexpr std::string_view text_prefix = "model.";
constexpr std::size_t piece_elements = 1 << 20;
constexpr int least_run = 64;  // elements that are worth a read of their own

void warn_of(std::string_view what, std::span<const std::string> names) {
  const auto shown = names.first(std::min<std::size_t>(names.size(), 12));
  if (shown.empty()) return;
  log::warn("these {} are not used, as they are not by transformers: {}{}", what, join(shown),
            shown.size() < names.size() ? fmt::format(" and {} more", names.size() - shown.size()) : "");
}

/// Its elements in the tensor that holds it, if they are in order there.
Region region_of(const Source::Part& part, bool fused) {
  const auto [whole, row, column] = part.cut.value_or(Source::Cut{part.shape});
  const auto stride = static_cast<std::size_t>(part.columns());
  const auto rows = static_cast<std::size_t>(part.shape[0]);
  const std::size_t above = fused ? part.matrix * part.fused_rows() + part.rows.place_of(row) : row;
  if (fused && !part.rows.is_one_run())
    return {above * stride, part.rows.run * stride, part.rows.stride * stride, rows / part.rows.run};
  return {above * stride + column, part.shape.elements() / rows, stride, rows};
}

/// Older writers store a bias or a zero point of zeros where there is none.
bool adds_nothing(const Shards& files, const std::string& name) {
  const StoredTensor& tensor = files.tensor(name);
  if (!name.ends_with(".bias") && !(name.ends_with("_zero_point") && tensor.dtype != "I32")) return false;
  return std::ranges::all_of(files.read_all<std::uint8_t>(name, {0, tensor.bytes()}),
                             [](int byte) { return byte == 0; });
}

}  // namespace

bool is_of_no_use(std::string_view name, const ModelConfig& config) {
  if (name.starts_with(text_prefix)) name.remove_prefix(text_prefix.size());
  constexpr std::array others{"mtp.",         "visual.",       "vision_tower.", "multi_modal_projector.",
                              "audio_tower.", "embed_vision.", "embed_audio.",  "vision_embedder."};
  constexpr std::array endings{"rotary_emb.inv_freq", "self_attn.k_scale",      "self_attn.v_scale",
                               "self_attn.kv_scale",  "self_attn.k_zero_point", "self_attn.v_zero_point",
                               "k_proj.k_scale",      "v_proj.v_scale"};
  const bool scales_cache = config.scheme && config.scheme->scales_cache &&
                            (name.ends_with("k_proj.output_scale") || name.ends_with("v_proj.output_scale"));
  const std::int64_t past_last =
      name.starts_with("layers.") ? std::atoi(&name[7]) - std::ssize(config.layers) : -1;
  return std::ranges::any_of(others, [&](const char* other) { return name.starts_with(other); }) ||
         std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); }) ||
         std::ranges::any_of(
             config.spare_modules,
             [&](const std::string& module) { return name.find(module) != std::string::npos; }) ||
         scales_cache || (past_last >= 0 && past_last < config.prediction_layers);
}

Checkpoint::Checkpoint(const fs::path& folder) : config_{ModelConfig::load(folder)} {
  const auto files = std::make_shared<Shards>(folder);
  files_ = files;
  choose_names();
  if (has_adapter(folder)) files->patch(patches_from(folder));
  choose_cache_formats();
  unpacked_ = config_;
  config_.pack([&](const Source::Part& part) { return find_packing(part); });
  require(config_.weights());
  find_unused();
  if (!config_.mtp) return;
  std::error_code ignored;
  constexpr const char* apart = "mtp.safetensors";
  const auto with_head =
      fs::exists(folder / apart, ignored) ? std::make_shared<Shards>(folder, apart) : files_;
  if (with_head->has(config_.mtp->state_norm.weight->parts[0].name)) config_.mtp_files = with_head;
}

Checkpoint::Checkpoint(std::shared_ptr<const Shards> files, std::shared_ptr<const Scheme> scheme)
    : config_{.scheme = std::move(scheme)}, files_{std::move(files)} {}

void Checkpoint::require(const std::vector<Weight>& weights) const {
  for (const Weight& weight : weights) {
    for (const Source::Part& part :
         weight->is_stored_packed() ? std::span<const Source::Part>{} : weight->parts) {
      const Source::Part& holder = holder_of(part);
      const std::string name = stored_name(holder);
      const std::string dtype = stored_name_of(files_->float_dtype(name));
      const bool swapped = holder.has_inputs_first(files_->tensor(name).shape);
      files_->file_of(name).require({name, dtype, swapped ? holder.swapped() : holder.stored_shape()});
    }
  }
}

void Checkpoint::keep_share(const Ranks& ranks) {
  // The second rank's shares start at their own size, so it stands for all, and every rank refuses alike.
  const Ranks second{std::min(ranks.count() - 1, 1), ranks.count(), [](auto&&... /*unused*/) {}};
  for (const Ranks* whose : {&second, &ranks}) {
    config_ = split(unpacked_, *whose);
    config_.pack([&](const Source::Part& part) {
      std::optional<Packing> packing = find_packing(part);
      blaming(quote(stored_name(part)), [&] {
        if (packing && !packing->order.empty() && part.shape[1] != part.stored_shape()[1])
          fail("its inputs are reordered (desc_act), so ranks cannot share them out");
        if (packing) matrix(part);
      });
      return packing;
    });
  }
}

void Checkpoint::choose_names() {
  prefix_ = text_prefix;
  for (const std::string nested : {"language_model.model.", "model.language_model.", "backbone."}) {
    for (const Weight& weight : {config_.lookup.table, config_.head.norm.weight}) {
      if (files_->has(nested + weight->parts[0].name.substr(text_prefix.size()))) prefix_ = nested;
    }
  }
  table_name_ = own_table_name();
  head_name_ = "language_model.lm_head.weight";
  if (!files_->has(head_name_) && !is_quantized(*files_, head_name_)) head_name_ = "lm_head.weight";
  if (config_.is_tied() && is_quantized(*files_, head_name_)) config_.tie(false);
  if (!config_.is_tied() || !files_->has(head_name_)) return;
  // As in transformers, either name serves a tied pair, and a stored head that differs wins over the config.
  if (!files_->has(table_name_)) {
    table_name_ = head_name_;
  } else if (!same_tensors(head_name_, table_name_)) {
    config_.tie(false);
  }
}

std::map<std::string, Patch> Checkpoint::patches_from(const fs::path& folder) {
  if (config_.scheme)
    fail("{} has an adapter beside a quantised model: merge it into the plain one, and quantise that",
         quote(folder.native()));
  if (table_name_ != head_name_ && files_->has(head_name_)) config_.tie(false);
  require(config_.weights());
  auto patches = read_adapter(folder, *this, config_.unused);
  if (config_.is_tied() && patches.contains(table_name_))
    fail("the adapter changes {}, and the model ties its head to that, so neither can be adapted",
         quote(table_name_));
  return patches;
}

void Checkpoint::choose_cache_formats() {
  for (Layer& layer : config_.layers) {
    for (Step& step : layer) {
      auto* attention = std::get_if<Attention>(&step.op);
      if (attention == nullptr) continue;
      if (attention->lender) {
        attention->cache_format = config_.owner_of(*attention).cache_format;
        continue;
      }
      const Projection& heads = *writer_of(layer, step.input)->as<Projection>();
      if (heads.bias) require({heads.bias});
      attention->cache_format = cache_format_of(*this, *attention, heads);
    }
  }
}

/// The tensors say whether a module is quantised, since each library reads its list of exceptions otherwise.
std::optional<Packing> Checkpoint::find_packing(const Source::Part& part) {
  const Source::Part& holder =
      part.fused && is_quantized(*files_, stored_name(*part.fused)) ? *part.fused : part;
  if (!is_quantized(*files_, stored_name(holder))) return {};
  const StoredModule module{stored_name(holder), holder.stored_shape(), files_.get()};
  if (!config_.scheme)
    fail("{} is quantised, and config.json has no quantization_config", quote(module.name));
  StoredMatrix& stored = matrices_.emplace(part.name, config_.scheme->describe(module)).first->second;
  stored.is_fused = &holder != &part;
  return stored.check(*files_);
}

std::string Checkpoint::own_table_name() const {
  return prefix_ + config_.lookup.table->parts[0].name.substr(text_prefix.size());
}

std::string Checkpoint::stored_name(const Source::Part& part) const {
  if (!config_.lookup.table) return part.name;
  if (part.name == config_.lookup.table->parts[0].name) return table_name_;
  return part.name.starts_with(text_prefix) ? prefix_ + part.name.substr(text_prefix.size()) : head_name_;
}

const Source::Part& Checkpoint::holder_of(const Source::Part& part) const {
  return part.fused && files_->has(stored_name(*part.fused)) ? *part.fused : part;
}

std::vector<std::string> Checkpoint::tensors_of(const std::vector<Weight>& weights) const {
  std::vector<std::string> names;
  for (const Weight& weight : weights) {
    for (const Source::Part& part : weight->parts)
      std::ranges::move(weight->is_stored_packed() ? matrix(part).names(*files_)
                                                   : std::vector{stored_name(holder_of(part))},
                        std::back_inserter(names));
  }
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

bool Checkpoint::same_tensors(const std::string& a, const std::string& b) const {
  const Dims shape = files_->tensor(a).shape;
  if (shape != files_->tensor(b).shape) return false;
  const DType dtype = files_->float_dtype(a) == files_->float_dtype(b) ? files_->float_dtype(a) : DType::f32;
  const auto elements = static_cast<std::size_t>(shape.elements());
  std::atomic<bool> same = true;
  parallel_for(ceil_div(elements, piece_elements), [&](std::size_t piece) {
    const auto bytes_of = [&](const std::string& name) {
      const std::size_t first = piece * piece_elements;
      std::vector<std::byte> bytes(std::min(piece_elements, elements - first) * size_of(dtype));
      files_->read_as(name, {}, dtype, first, bytes);
      return bytes;
    };
    if (same && bytes_of(a) != bytes_of(b)) same = false;
  });
  return same;
}

void Checkpoint::find_unused() {
  std::set<std::string> taken{head_name_};
  std::ranges::move(tensors_of(config_.weights()), std::inserter(taken, taken.end()));
  std::set<std::string> packed;
  for (const auto& [part, matrix] : matrices_) packed.insert(matrix.module_name);
  for (const std::string& name : files_->names()) {
    if (taken.contains(name) || is_of_no_use(name, config_)) continue;
    const std::string module = name.substr(0, name.rfind('.'));
    // A plain weight with scales beside it is meant to be rounded on loading.
    const bool has_scales = taken.contains(module + ".weight") && name.ends_with("_scale");
    if (!packed.contains(module) && !has_scales) {
      unused_.push_back(quote(name));
    } else if (!adds_nothing(*files_, name)) {
      files_->refuse(name, "the quantization_config has no use for it, so the module would be misread");
    }
  }
}

void Checkpoint::warn_of_unused(const ModelConfig& config) const {
  warn_of("keys of config.json", config.unused);
  warn_of("stored tensors", unused_);
}

void Checkpoint::read(const Source& source, DType dtype, std::size_t first,
                      std::span<std::byte> bytes) const {
  if (!source.transposed) return read_parts(source, dtype, first, bytes);
  const std::size_t size = size_of(dtype);
  std::vector<std::byte> stored(source.shape.elements() * size);
  read_parts(source, dtype, 0, stored);
  for (std::size_t i = first; i < first + bytes.size() / size; ++i)
    std::memcpy(&bytes[(i - first) * size],
                &stored[(i % source.shape[1] * source.shape[0] + i / source.shape[1]) * size], size);
}

void Checkpoint::read_part(const Source::Part& part, DType dtype, std::size_t first,
                           std::span<std::byte> bytes) const {
  const Source::Part& holder = holder_of(part);
  const std::string name = stored_name(holder);
  const bool swapped = holder.has_inputs_first(files_->tensor(name).shape);
  if (&holder == &part || (!swapped && part.rows.run * part.columns() >= least_run))
    return files_->read_as(name, region_of(part, &holder != &part), dtype, first, bytes);

  // Its runs are too short to be read one by one.
  const std::size_t size = size_of(dtype);
  const std::size_t columns = part.columns();
  const std::size_t rows = part.fused_rows();
  std::vector<std::byte> matrix(rows * columns * size);
  files_->read_as(name, {part.matrix * rows * columns, rows * columns}, dtype, 0, matrix);
  const int top = part.cut ? part.cut->row : 0;
  const std::size_t count = bytes.size() / size;
  parallel_for(ceil_div(count, piece_elements), [&](std::size_t piece) {
    for (std::size_t i = piece * piece_elements; i < std::min((piece + 1) * piece_elements, count); ++i) {
      const std::size_t row = part.rows.place_of(top + static_cast<int>((first + i) / columns));
      const std::size_t column = (first + i) % columns;
      std::memcpy(&bytes[i * size], &matrix[(swapped ? column * rows + row : row * columns + column) * size],
                  size);
    }
  });
}

void Checkpoint::read_parts(const Source& source, DType dtype, std::size_t first,
                            std::span<std::byte> bytes) const {
  const std::size_t size = size_of(dtype);
  for (const Source::Part& part : source.parts) {
    const auto elements = static_cast<std::size_t>(part.shape.elements());
    const std::size_t skipped = std::min(first, elements);
    const std::size_t taken = std::min((elements - skipped) * size, bytes.size());
    if (taken > 0) read_part(part, dtype, skipped, bytes.first(taken));
    bytes = bytes.subspan(taken);
    first -= skipped;
  }
  std::ranges::fill(bytes, std::byte{0});
}

std::vector<float> Checkpoint::read_floats(const Source& source) const {
  std::vector<float> values(source.shape.elements());
  if (!source.packing) {
    read(source, DType::f32, 0, std::as_writable_bytes(std::span{values}));
    return values;
  }
  float* next = values.data();
  for (const Source::Part& part : source.parts)
    matrix(part).dequantize(*files_, source.packing->order,
                            std::exchange(next, next + part.shape.elements()));
  return values;
}

std::string Checkpoint::hash() const {
  Hasher hasher;
  std::string piece;
  for (const std::string& name : tensors_of(config_.weights())) {
    const StoredTensor& tensor = files_->tensor(name);
    hasher.add(tensor.dtype).add(to_string(tensor.shape));
    for (std::uint64_t offset = 0; offset < tensor.bytes(); offset += piece.size()) {
      piece.resize(std::min<std::uint64_t>(piece_elements, tensor.bytes() - offset));
      files_->read(name, {}, offset, std::as_writable_bytes(std::span{piece}));
      hasher.add(piece);
    }
  }
  return hasher.hex();
}

}  // namespace kjit::models
