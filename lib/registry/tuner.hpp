#pragma once

#include <kjit/registry/tune.hpp>

#include "registry/op_type.hpp"

namespace kjit::registry {

/// Checks and times ops that differ in their tuning alone. The results are in the same order.
std::vector<TuneCandidate> race(const Context& context, const std::vector<SharedOp>& ops,
                                const TuneOptions& options);

Json to_json(const TuneCandidate& candidate);
Json to_json(const TuneResult& result);

}  // namespace kjit::registry
