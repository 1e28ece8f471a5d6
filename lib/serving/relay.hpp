// A scheduler's steps on their way from the first rank, which plans them, to the others.
#pragma once

#include "models/model_state.hpp"
#include "serving/policy.hpp"

namespace kjit::serving {

/// Queues a step, on any rank, and gives its logits.
ConstTensorView run_step(detail::CacheState& cache, const Step& step);

void send_step(const Ranks& ranks, const Step& step);
void send_end(const Ranks& ranks);

/// Runs the steps that are sent, until the end is.
void follow_steps(detail::CacheState& cache);

}  // namespace kjit::serving
