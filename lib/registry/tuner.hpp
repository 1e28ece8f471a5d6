#pragma once

#include <cmath>

#include <kjit/registry/tune.hpp>

#include "registry/op_type.hpp"

namespace kjit::registry {

/// Checks and times ops that differ in their tuning alone. The results are in the same order.
std::vector<TuneCandidate> race(const Context& context, const std::vector<SharedOp>& ops,
                                const TuneOptions& options);

/// The lowest is the best.
inline double rank_of(const TuneCandidate& candidate) {
  return candidate.rejection.empty() ? candidate.score : HUGE_VAL;
}

Json to_json(const TuneCandidate& candidate);
Json to_json(const TuneResult& result);

}  // namespace kjit::registry
