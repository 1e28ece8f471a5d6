#pragma once

#include <map>

#include "engine/engine.hpp"
#include "kv_cache/layout.hpp"
#include "model/checkpoint.hpp"

namespace kjit::models {

using HostWeights = std::map<Weight, std::vector<float>>;

HostWeights read_host_weights(const Checkpoint& checkpoint, const LoadProgress& progress);

/// In f32 on the CPU. It takes memory for a page when that is first written. With an `owner`, its ops have
/// that one's pages, in order.
std::pair<std::shared_ptr<Buffers>, std::shared_ptr<Engine>> reference_engine(const ModelConfig& config,
                                                                              const HostWeights& weights,
                                                                              const CacheLayout& layout,
                                                                              const Buffers* owner);

}  // namespace kjit::models
