// A model's description, from its folder's JSON files.
#pragma once

#include <kjit/models/ranks.hpp>

#include "core/files.hpp"
#include "model/steps.hpp"

namespace kjit::models {

class Scheme;
class Shards;
struct MtpHead;

inline constexpr int max_model_positions = 1 << 30;

/// Tensors have the names of a model for text alone, whatever prefix a checkpoint gives them.
struct ModelConfig {
  /// Errors name the file and the key. Its matrices are plain until `pack`.
  static ModelConfig load(const fs::path& folder);

  /// Gives each part of the layers' matrices and of an untied head its packing, if it has one.
  void pack(const std::function<std::optional<Packing>(const Source::Part&)>& packing_of);

  /// For a config with no tensors to ask: as its scheme says.
  void pack_as_declared();

  bool is_packed() const;

  std::vector<Weight> matrices() const;  // of the layers

  /// What a token reads of those, as they are kept.
  std::int64_t projection_bytes() const;

  /// Makes the head the embedding's table, or a weight of its own.
  void tie(bool tied);
  bool is_tied() const { return head.weight == lookup.table; }

  /// Each once. A corpus's hash depends on their order.
  std::vector<Weight> weights() const;

  /// Calls `visit` with each step's op as its own type.
  void for_each_op(const auto& visit) const {
    for (const Layer& layer : layers) {
      for (const Step& step : layer) std::visit(visit, step.op);
    }
  }

  template <class Kind>
  std::vector<const Kind*> ops_of() const {
    std::vector<const Kind*> found;
    for_each_op([&]<class Other>(const Other& op) {
      if constexpr (std::derived_from<Other, Kind>) found.push_back(&op);
    });
    return found;
  }

  /// Of each op that keeps any, by its address. What `Keep` steps keep comes last, under a null one.
  std::vector<std::pair<const void*, State>> states() const;
  bool is_recurrent() const;

  /// Of the keys and values that an attention reads.
  const Attention& owner_of(const Attention& step) const;

  Reach reach_of(std::int64_t length) const { return length > near_positions ? Reach::far : Reach::near; }

  /// Those that sequences of up to this length have.
  std::vector<Reach> reaches(int length) const;

  /// Throws unless there are some, and all are in the vocabulary.
  void require_tokens(std::span<const int> tokens) const;

  int vocabulary = 0;
  int hidden = 0;
  int max_positions = 0;
  int near_positions = max_model_positions;
  Lookup lookup;  // with no table, a Gather starts the hidden state
  std::vector<Layer> layers;
  Head head;  // with no weight, there are no logits
  std::vector<int> end_tokens;
  std::shared_ptr<const Scheme> scheme;  // of quantisation
  std::vector<std::string> unused;  // keys that change nothing in transformers either, quoted for a warning
  std::vector<std::string> spare_modules;   // which a checkpoint may store, and transformers does not read
  int prediction_layers = 0;                // of further tokens, which are stored after the model's own
  std::shared_ptr<const MtpHead> mtp;       // if the family has one; a checkpoint may still lack it
  std::shared_ptr<const Shards> mtp_files;  // if it does not
  int kept_width = 0;                       // of what `Keep` steps keep

  // If it is one rank's share. Its table and head then have some tokens' rows, and an all-reduce follows
  // both.
  std::optional<Ranks> ranks;
  int first_token = 0;
};

/// A checkpoint's layer for multi-token prediction, under the names that it is stored by.
struct MtpHead {
  std::string prefix;  // of all its tensors
  Norm embedding_norm;
  Norm state_norm;
  Projection join;  // of those two
  Layer layer;
  Norm output_norm;
};

}  // namespace kjit::models
