// A trained drafter, as a few small models that share weights and pages. Each kind has a file in this folder.
#pragma once

#include "core/json.hpp"
#include "model/config.hpp"

namespace kjit::models {

struct DrafterConfig {
  /// Its first, which is `draft`, and then those that it has of the others.
  std::vector<const ModelConfig*> stages() const;

  /// So many of the target's tokens have logits.
  int vocabulary(const ModelConfig& target) const {
    return rows.empty() ? std::min(draft.vocabulary, target.vocabulary) : target.vocabulary;
  }

  int most_drafts() const { return block > 0 ? block - first_scoring : INT32_MAX; }

  /// Each once.
  std::vector<Weight> weights() const;

  std::vector<int> taps;  // the target's layers whose outputs it reads; -1 is the embedding
  ModelConfig context;    // caches keys for each token of the target's, from those outputs
  ModelConfig draft;      // scores the next token, or a block of them

  // A block is the latest token, and then masks.
  int block = 0;  // its most tokens, or 0 if drafts come one by one
  int mask_token = 0;
  int first_scoring = 0;  // the row that scores the first draft

  std::vector<int> rows;  // of the head, or -1, for each of the target's tokens; none if those are the same
  double logit_scale = 1;
  std::optional<ModelConfig> markov;  // adds to a draft's logits, from the token before
  std::optional<ModelConfig>
      confidence;  // the logit that it is accepted, from that token and `draft`'s last layer
  double confidence_bias = 0;
};

/// What a description may ask of a drafter's tensors.
struct DrafterTensors {
  std::function<bool(const std::string& name)> has;
  std::function<std::vector<double>(const std::string& name, int count)> numbers;
  std::function<std::optional<Packing>(const Source::Part&)> packing_of;
};

/// Where a drafter is stored.
struct DrafterSource {
  std::shared_ptr<const Shards> files;  // with none, its weights are random
  std::shared_ptr<const Scheme> scheme{};
  Json json{};  // its config.json, or null for the target's own MTP head
};

/// From a config.json.
bool is_drafter(const Json& json);

/// Throws, naming the key, for what is unknown or made for another target. Tensors have their stored names.
DrafterConfig describe_drafter(const Json& json, const ModelConfig& target, const DrafterTensors& tensors);
DrafterConfig describe_mtp(const MtpHead& head, const ModelConfig& target, const DrafterTensors& tensors);

/// The config.json of a drafter of the usual sizes, for timing: eagle3 or dflash.
Json usual_drafter(std::string_view kind, const ModelConfig& target);

}  // namespace kjit::models
