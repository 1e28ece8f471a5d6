// A scheduler's steps on their way from the first rank, which plans them, to the others.
#pragma once

#include "generate/loop.hpp"

namespace kjit::models {

void send_step(const Ranks& ranks, const StepPlan& step);
void send_end(const Ranks& ranks);

/// Runs the steps that are sent, until the end is.
void follow_steps(detail::CacheState& cache);

}  // namespace kjit::models
