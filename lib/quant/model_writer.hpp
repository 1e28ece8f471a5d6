// Makes a quantised model's folder, under another name until it is whole.
#pragma once

#include <deque>
#include <future>

#include "core/folder_draft.hpp"
#include "core/json.hpp"
#include "model/checkpoint.hpp"
#include "model/formats/recipe.hpp"
#include "ops/quant/packed_shape.hpp"
#include "quant/matrix_writer.hpp"

namespace kjit::quant {

class ModelWriter {
 public:
  /// Unless it `writes`, it only tells shapes.
  ModelWriter(const fs::path& source_folder, const models::Checkpoint& source, const fs::path& out,
              const models::Recipe& recipe, bool writes = true);
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;

  /// Removes what it has written, unless it has finished.
  ~ModelWriter();

  /// As a part of its own, even if the source's is tied.
  const models::Source::Part& head() const { return head_; }

  /// Nothing for a part that stays plain.
  std::optional<ops::PackedShape> shape_of(const models::Source::Part& part) const;

  /// Fetches, packs and writes on another thread, so an error may come from a later call.
  void add(const models::Source::Part& part, std::function<ops::LooseWeights()> fetch);

  /// Adds all other tensors and files as they are.
  void finish();

 private:
  /// A tensor's bytes are its own, or else those of a source's tensor.
  struct Item : TensorBytes {
    std::string copied{};
  };

  std::optional<models::StoredMatrix> describe(const models::Source::Part& part) const;

  /// Gives all of a fused tensor, once this was its last part.
  std::optional<ops::LooseWeights> join(const models::Source::Part& part, const ops::LooseWeights& own);
  void in_background(std::function<void()> work);
  void copy_plain_tensors();
  void add_item(Item item);
  void write_shard();
  void name_shards() const;
  Json new_config() const;

  fs::path source_folder_;
  const models::Checkpoint& source_;
  fs::path out_;
  std::optional<FolderDraft> draft_;  // if it writes
  Json scheme_json_;
  std::shared_ptr<const models::Scheme> scheme_;
  models::Source::Part head_;

  std::map<std::string, std::pair<ops::LooseWeights, std::int64_t>> joined_;  // with the rows that have come
  std::vector<Item> waiting_;
  std::vector<std::vector<StoredTensor>> shards_;
  std::deque<std::shared_future<void>> work_;  // each waits for the one before it
};

}  // namespace kjit::quant
