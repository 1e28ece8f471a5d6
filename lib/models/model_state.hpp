#pragma once

#include <set>

#include <kjit/models/model.hpp>

#include "core/access.hpp"
#include "models/checkpoint.hpp"
#include "models/engines/reference_engine.hpp"
#include "models/ledger.hpp"
#include "models/megakernel/engine.hpp"

namespace kjit::detail {

/// It has one of the two kinds of weights.
struct ModelState {
  models::ModelConfig config;
  std::optional<models::DeviceWeights> on_gpu{};
  models::HostWeights on_cpu{};
};

struct CacheState {
  CacheState(std::shared_ptr<const ModelState> its_model, const CacheOptions& options,
             const models::CacheExtras& extras = {});

  /// `choice` is as in CacheOptions.
  ConstTensorView forward(std::span<const Feed> batch, std::optional<DecoderEngine> choice);

  /// After the engine's `begin_batch`.
  void run(const models::Pass& pass, std::optional<DecoderEngine> choice);

  void run_on_gpu(const models::Pass& pass, std::optional<DecoderEngine> choice);

  /// For a pass of so many tokens. If it cannot, this logs why, once.
  bool megakernel_serves(int tokens, models::Reach reach);

  /// The same for each size and every reach, compiled together. Says whether it serves them all.
  bool prepare_megakernel(const std::vector<int>& sizes);

  /// Throws if a pass is known to have gone wrong.
  void require_sound() const;

  std::vector<float> host_logits() const;

  std::shared_ptr<const ModelState> model;
  models::CacheLayout layout;
  models::Ledger ledger{model->config, layout};
  std::optional<DecoderEngine> usual_engine;
  int max_blocks;
  std::string_view remedy = "make a new cache";  // for a pass that has gone wrong

  std::unique_ptr<models::Engine> engine;
  models::ComposedEngine* gpu = nullptr;                 // the same, unless it is the reference
  std::unique_ptr<models::MegakernelEngine> megakernel;  // once it has been asked for
  std::set<std::string> refusals;                        // that have been logged

  ConstTensorView logits;
  DecoderEngine latest_engine = DecoderEngine::reference;
};

}  // namespace kjit::detail

namespace kjit::models {

/// On the Compiler's GPU, or the reference with none.
Model load_model(const Compiler* compiler, const Checkpoint& checkpoint, const LoadProgress& progress);
Model load_share(const Compiler* compiler, const fs::path& folder, const Ranks& ranks,
                 const LoadProgress& progress);

/// With weights that are made on the GPU, for timing.
Model random_model(const Compiler& compiler, const ModelConfig& config);

/// Throws unless a model on the GPU, or one on the CPU, can have that engine.
void require_possible(DecoderEngine engine, bool on_gpu);

/// Throws if it has been moved from.
detail::CacheState& cache_state(const Cache& cache);

}  // namespace kjit::models
