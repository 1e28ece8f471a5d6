#pragma once

#include "core/access.hpp"
#include "engine/runner.hpp"
#include "engine/weight_forms.hpp"
#include "kv_cache/block_manager.hpp"

namespace kjit::detail {

struct CacheState {
  CacheState(const Model& model, const CacheOptions& options, const models::CacheExtras& extras = {});

  /// `choice` is as in CacheOptions.
  ConstTensorView forward(std::span<const Feed> batch, std::optional<DecoderEngine> choice,
                          const std::function<void(const models::Pass&)>& after_each = {});

  /// Unless they must be `whole`, only their argmax may be true.
  const ConstTensorView& require_logits(bool whole = true) const;
  std::vector<float> host_logits() const { return runner.to_host(require_logits()); }

  const models::ModelConfig& config;
  const models::CacheLayout layout;
  models::BlockManager blocks{config, layout};
  models::Runner runner;
  std::optional<DecoderEngine> usual_engine;
  ConstTensorView logits;
};

}  // namespace kjit::detail

namespace kjit::models {

/// On the Compiler's GPU, or the reference with none.
Model load_model(const Compiler* compiler, const Checkpoint& checkpoint, const LoadProgress& progress,
                 const WeightForms& forms = WeightForms::from_environment());
Model load_share(const Compiler* compiler, const fs::path& folder, const Ranks& ranks,
                 const LoadProgress& progress);

/// With weights that are made on the GPU, for timing.
Model random_model(const Compiler& compiler, const ModelConfig& config,
                   const WeightForms& forms = WeightForms::from_environment());

/// The weights of a trained drafter, beside those of its target, which must outlive them.
std::shared_ptr<const detail::ModelState> load_drafter(const DrafterCheckpoint& checkpoint,
                                                       const detail::ModelState& target);

/// Throws for a trained drafter.
const ModelConfig& config_of(const Model& model);

/// Throws if it has been moved from.
detail::CacheState& cache_state(const Cache& cache);

}  // namespace kjit::models
