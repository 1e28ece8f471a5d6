#pragma once

#include "model/checkpoint.hpp"

namespace kjit::models {

/// How a cache in FP8 is to keep the keys and values of a step, which come from `heads`.
CacheFormat cache_format_of(const Checkpoint& checkpoint, const Attention& step, const Projection& heads);

}  // namespace kjit::models
