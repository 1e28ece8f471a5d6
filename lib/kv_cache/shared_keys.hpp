// Cascade attention: which sequences of a pass read their common pages together.
#pragma once

#include "kv_cache/layout.hpp"
#include "kv_cache/pass.hpp"

namespace kjit::models {

/// All of a pass's pieces if it only decodes, and otherwise the single tokens that come first.
int sharing_pieces(const Pass& pass, const CacheLayout& layout);

/// The runs that spare the most reading, or none if that would not pay for their kernels.
std::vector<SharedKeys> find_shared_keys(const Pass& pass, const CacheLayout& layout);

std::int64_t spared_pages(std::span<const SharedKeys> runs);

}  // namespace kjit::models
