#pragma once

#include <kjit/models/decoder.hpp>

#include "engine/model_state.hpp"
#include "generate/policy.hpp"

namespace kjit::models {

inline constexpr std::string_view invariance_needs_composed =
    "engine: batch_invariant needs composed, since the megakernel's bits are not those of larger batches";

/// A DecoderOptions or a SchedulerOptions, checked and filled in.
struct Settings {
  static Settings of_decoder(const ModelConfig& config, const DecoderOptions& options, bool on_gpu);
  Settings(const ModelConfig& config, const SchedulerOptions& options, std::optional<std::int64_t> its_room);

  /// With all the room that they could want, so that bad options are refused before any weight is read.
  static Settings check(const ModelConfig& config, const SchedulerOptions& options, bool on_gpu) {
    return {config, options, on_gpu ? std::optional{INT64_MAX} : std::nullopt};
  }

  /// For the GPU's memory as it is now.
  static Settings of(const detail::ModelState& model, const SchedulerOptions& options,
                     std::int64_t most_room = INT64_MAX);

  /// A size for each width of the megakernel that it may use.
  std::vector<int> pass_sizes(const ModelConfig& config) const;

  /// Those kernels, while the weights load.
  std::future<void> compile_ahead(const Compiler& compiler, const ModelConfig& config) const {
    return MegakernelEngine::compile_ahead(
        compiler, WeightForms::from_environment().applied_to(config, compiler.arch()),
        {config, cache, extras}, *cache.max_blocks, pass_sizes(config));
  }

  std::optional<std::int64_t> room;  // the GPU's memory that the cache may take, or nothing on the CPU
  CacheOptions cache;
  CacheExtras extras;
  std::optional<Model> draft_model;
  std::shared_ptr<const DrafterCheckpoint> trained;           // from that, or the model's own MTP head
  std::shared_ptr<const detail::ModelState> trained_weights;  // if an earlier loop has loaded them
  Policy::Rules rules{};

 private:
  Settings() = default;

  /// What both kinds of options have.
  void take(const ModelConfig& config, const auto& options, bool on_gpu);
  void choose_drafter(const ModelConfig& config, std::optional<int> drafts,
                      const std::optional<std::string>& format, bool on_gpu);

  bool takes_prompts_ = false;  // so a step may have any size
};

}  // namespace kjit::models
