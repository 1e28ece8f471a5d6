#pragma once

#include "models/model_state.hpp"
#include "serving/policy.hpp"

namespace kjit::serving {

/// A SchedulerOptions, checked and filled in.
struct Settings {
  Settings(const models::ModelConfig& config, const SchedulerOptions& options,
           std::optional<std::int64_t> its_room);

  /// With all the room that they could want, so that bad options are refused before any weight is read.
  static Settings check(const models::ModelConfig& config, const SchedulerOptions& options, bool on_gpu) {
    return {config, options, on_gpu ? std::optional{INT64_MAX} : std::nullopt};
  }

  /// For the GPU's memory as it is now.
  static Settings of(const detail::ModelState& model, const SchedulerOptions& options,
                     std::int64_t most_room = INT64_MAX);

  /// A size for each width of the megakernel that it may use.
  std::vector<int> pass_sizes(const models::ModelConfig& config) const;

  std::optional<std::int64_t> room;  // the GPU's memory that the cache may take, or nothing on the CPU
  CacheOptions cache;
  models::CacheExtras extras;
  Policy::Rules rules{};
};

}  // namespace kjit::serving
