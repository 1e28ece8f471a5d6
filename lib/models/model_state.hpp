#pragma once

#include <kjit/models/model.hpp>

#include "core/access.hpp"
#include "models/checkpoint.hpp"
#include "models/engines/composed_engine.hpp"
#include "models/engines/reference_engine.hpp"
#include "models/ledger.hpp"

namespace kjit::detail {

/// It has one of the two kinds of weights.
struct ModelState {
  models::ModelConfig config;
  std::optional<models::DeviceWeights> on_gpu{};
  models::HostWeights on_cpu{};
};

struct CacheState {
  CacheState(std::shared_ptr<const ModelState> its_model, const CacheOptions& options);

  ConstTensorView forward(std::span<const Feed> batch);
  std::vector<float> host_logits() const;

  std::shared_ptr<const ModelState> model;
  models::CacheLayout layout;
  models::Ledger ledger{model->config, layout};
  std::unique_ptr<models::Engine> engine;
  models::ComposedEngine* gpu = nullptr;  // the same, unless it is the reference
  ConstTensorView logits;
};

}  // namespace kjit::detail

namespace kjit::models {

/// On the Compiler's GPU, or the reference with none.
Model load_model(const Compiler* compiler, const Checkpoint& checkpoint, const LoadProgress& progress);

/// With weights that are made on the GPU, for timing.
Model random_model(const Compiler& compiler, const ModelConfig& config);

/// Throws if it has been moved from.
detail::CacheState& cache_state(const Cache& cache);

}  // namespace kjit::models
