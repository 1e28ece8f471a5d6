#include "quant/model_writer.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/interrupt.hpp"
#include "core/json_file.hpp"
#include "model/adapter.hpp"
#include "model/formats/scheme.hpp"

namespace kjit::quant {
namespace {

constexpr std::uint64_t shard_bytes = 1U << 30U;
constexpr std::size_t most_queued = 24;  // matrices, which bounds the memory

std::uint64_t bytes_of(const std::vector<StoredTensor>& tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), std::uint64_t{0}, std::plus{},
                               std::mem_fn(&StoredTensor::bytes));
}

std::string shard_draft(std::size_t number) { return fmt::format("model-{}.safetensors", number); }

fs::path checked_target(const fs::path& out, const fs::path& source) {
  if (out.empty()) fail("the output folder has no name");
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(out) / "", error);
  if (error) fail<FileError>("cannot create {}: {}", quote(out.native()), error.message());
  if (!target.has_filename()) target = target.parent_path();
  const fs::path model = fs::canonical(source);
  if (std::ranges::mismatch(model, target).in1 == model.end())
    fail("{} is in the model's own folder, which is never written to", quote(out.native()));
  return target;
}

bool holds_weights(const fs::path& file) {
  constexpr auto endings = std::to_array<std::string_view>(
      {".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"});
  return std::ranges::any_of(endings,
                             [&](std::string_view ending) { return file.native().ends_with(ending); });
}

/// Safetensors that are no form of the model's own, such as a drafter's in mtp.safetensors.
bool holds_more_weights(const fs::path& file, const models::Shards& own) {
  constexpr std::array forms{"model.", "model-", "consolidated", "pytorch_model", "adapter_model"};
  const std::string name = file.filename();
  return file.extension() == ".safetensors" && !own.has_file(name) &&
         std::ranges::none_of(forms, [&](const char* start) { return name.starts_with(start); });
}

/// A hidden folder is a tool's, and one with weights has another form of the model.
bool is_worth_copying(const fs::directory_entry& folder) {
  return !folder.is_symlink() && !folder.path().filename().native().starts_with('.') &&
         std::none_of(fs::directory_iterator{folder}, fs::directory_iterator{}, holds_weights);
}

void copy_other_files(const fs::path& from, const fs::path& to, const models::Shards& own) {
  make_directories(to);
  for (const fs::directory_entry& entry : fs::directory_iterator{from}) {
    check_interrupt();
    const fs::path name = entry.path().filename();
    if (entry.is_directory() && is_worth_copying(entry)) copy_other_files(entry, to / name, own);
    if (!entry.is_regular_file() || (holds_weights(name) && !holds_more_weights(name, own))) continue;
    fs::copy_file(entry, to / name);
    fs::permissions(to / name, fs::perms::owner_write, fs::perm_options::add);
  }
}

/// Other libraries want a stack's experts apart, and any other fused tensor whole.
const models::Source::Part& written_as(const models::Source::Part& part) {
  return part.fused && !part.is_in_stack() ? *part.fused : part;
}

Json with_member(const Json& object, const std::string& key, Json value) {
  Json::Object members = object.object();
  std::erase_if(members, [&](const auto& member) { return member.first == key; });
  members.emplace_back(key, std::move(value));
  return members;
}

}  // namespace

ModelWriter::ModelWriter(const fs::path& source_folder, const models::Checkpoint& source, const fs::path& out,
                         const models::Recipe& recipe, bool writes)
    : source_folder_{source_folder},
      source_{source},
      out_{checked_target(out, source_folder)},
      head_{"lm_head.weight", source.config().lookup.table->parts[0].shape} {
  if (source.config().is_packed()) fail("{} is already quantised", quote(source_folder.native()));
  scheme_json_ = recipe.scheme_for(source.config());
  std::vector<std::string> unused;
  scheme_ = models::parse_scheme(scheme_json_, unused);
  if (!writes) {
    FolderDraft::require_free(out_);
    return;
  }
  // First, so that a file which cannot be copied is found before the work is done.
  try {
    copy_other_files(source_folder, draft_.emplace(out_).path(), source.files());
    for (const char* name : {"config.json", "quantize_config.json", models::adapter_config_name})
      fs::remove(draft_->path() / name);
  } catch (const fs::filesystem_error& error) {
    fail<FileError>("cannot write {}: {}", quote(out_.native()), error.what());
  }
  in_background([this] { copy_plain_tensors(); });
}

ModelWriter::~ModelWriter() {
  for (const auto& each : work_) each.wait();
}

/// Scales have the weights' dtype, since transformers would round any other to that.
std::optional<models::StoredMatrix> ModelWriter::describe(const models::Source::Part& part) const {
  const models::StoredModule module{source_.stored_name(written_as(part)), written_as(part).shape};
  if (scheme_->skips(module.name)) return {};
  models::StoredMatrix matrix = scheme_->describe(module);
  const std::string table = source_.stored_name(source_.config().lookup.table->parts[0]);
  if (source_.files().float_dtype(table) == DType::f16 && !is_fp4(matrix.values.type()))
    matrix.scales.dtype = "F16";
  return matrix;
}

std::optional<ops::PackedShape> ModelWriter::shape_of(const models::Source::Part& part) const {
  const auto matrix = describe(part);
  if (!matrix) return {};
  return ops::PackedShape{matrix->declared_packing().format, part.shape[0], matrix->inputs};
}

void ModelWriter::in_background(std::function<void()> work) {
  for (; work_.size() >= most_queued; work_.pop_front()) work_.front().get();
  auto before = work_.empty() ? std::shared_future<void>{} : work_.back();
  work_.emplace_back(std::async(std::launch::async, [before, own = std::move(work)]() mutable {
    const auto now = std::exchange(own, {});  // so that its memory does not stay with the future
    if (const auto earlier = std::exchange(before, {}); earlier.valid()) earlier.get();
    now();
  }));
}

void ModelWriter::add(const models::Source::Part& part, std::function<ops::LooseWeights()> fetch) {
  in_background([this, part, matrix = describe(part).value(), own = std::move(fetch)] {
    const auto weights = &written_as(part) == &part ? own() : join(part, own());
    if (!weights) return;
    for (TensorBytes& tensor : tensors_of(matrix, *weights)) add_item({std::move(tensor)});
  });
}

std::optional<ops::LooseWeights> ModelWriter::join(const models::Source::Part& part,
                                                   const ops::LooseWeights& own) {
  auto& [all, rows] = joined_[part.fused->name];
  const auto place = [&](const auto& from, auto& to) {
    const std::size_t width = from.size() / part.shape[0];
    to.resize(width * part.fused_rows());
    for (int row = 0; width > 0 && row < part.shape[0]; ++row)
      std::copy_n(&from[row * width], width, &to[part.rows.place_of(row) * width]);
  };
  place(own.integers, all.integers);
  place(own.scales, all.scales);
  place(own.zeros, all.zeros);
  place(own.row_scales, all.row_scales);
  if ((rows += part.shape[0]) < part.fused_rows()) return {};
  return std::move(joined_.extract(part.fused->name).mapped().first);
}

void ModelWriter::copy_plain_tensors() {
  const models::ModelConfig& config = source_.config();
  std::set<std::string> replaced;
  for (const models::Weight& matrix : config.matrices()) {
    for (const models::Source::Part& part : matrix->parts) {
      if (describe(part)) replaced.insert(source_.stored_name(source_.holder_of(part)));
    }
  }
  if (describe(head_)) replaced.insert(source_.stored_name(head_));
  for (const std::string& name : source_.files().names()) {
    StoredTensor tensor = source_.files().tensor(name);
    // A tied pair may be stored under the head's name alone.
    if (name == source_.stored_name(config.lookup.table->parts[0])) tensor.name = source_.own_table_name();
    if (!replaced.contains(tensor.name)) add_item({{tensor}, name});
  }
}

void ModelWriter::add_item(Item item) {
  if (!shards_.empty() && bytes_of(shards_.back()) + item.tensor.bytes() > shard_bytes) write_shard();
  if (waiting_.empty()) shards_.emplace_back();
  shards_.back().push_back(item.tensor);
  waiting_.push_back(std::move(item));
}

void ModelWriter::write_shard() {
  constexpr std::size_t piece_bytes = 32U << 20U;
  write_safetensors(draft_->path() / shard_draft(shards_.size()), {{"format", "pt"}}, shards_.back(),
                    [&](const ByteSink& sink) {
                      std::vector<std::byte> piece;
                      for (const Item& item : std::exchange(waiting_, {})) {
                        const std::size_t bytes = item.tensor.bytes();
                        if (item.copied.empty()) sink(std::as_bytes(std::span{item.words}).first(bytes));
                        for (std::size_t first = 0; !item.copied.empty() && first < bytes;
                             first += piece.size()) {
                          piece.resize(std::min(piece_bytes, bytes - first));
                          source_.files().read(item.copied, {}, first, piece);
                          sink(piece);
                        }
                      }
                    });
}

void ModelWriter::name_shards() const {
  if (shards_.size() == 1)
    return fs::rename(draft_->path() / shard_draft(1), draft_->path() / models::Shards::single_name);
  Json::Object files;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards_.size());
    fs::rename(draft_->path() / shard_draft(i + 1), draft_->path() / name);
    for (const StoredTensor& tensor : shards_[i]) files.emplace_back(tensor.name, name);
    total += bytes_of(shards_[i]);
  }
  const Json index = Json::Object{{"metadata", Json::Object{{"total_size", total}}}, {"weight_map", files}};
  write_file_atomically(draft_->path() / models::Shards::index_name, index.dump(true) + "\n");
}

Json ModelWriter::new_config() const {
  Json config = with_json_file(source_folder_ / "config.json", [](const Json& json) { return json; });
  if (describe(head_)) {
    config = with_member(config, "tie_word_embeddings", false);
    if (const Json* nested = config.find("text_config"); nested != nullptr && !nested->is_null())
      config = with_member(config, "text_config", with_member(*nested, "tie_word_embeddings", false));
  }
  return with_member(config, "quantization_config", scheme_json_);
}

void ModelWriter::finish() {
  work_.back().get();
  write_shard();
  try {
    name_shards();
    write_file_atomically(draft_->path() / "config.json", new_config().dump(true) + "\n");
  } catch (const fs::filesystem_error& error) {
    fail<FileError>("cannot write {}: {}", quote(out_.native()), error.what());
  }
  draft_->finish("config.json");
}

}  // namespace kjit::quant
