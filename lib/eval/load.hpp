// A scheduler's speed under many requests that come at once, by the wall clock.
#pragma once

#include <kjit/serving/scheduler.hpp>

namespace kjit::models {

struct Load {
  int requests;
  int prompt;    // tokens of each, which share no prefix
  int generate;  // greedily
};

struct LoadRates {
  double seconds;
  double output;  // tokens a second, with the prompts' time included
  std::int64_t set_aside;
};

/// After a short load, to warm up.
LoadRates measure_load(Scheduler& scheduler, const Load& load);

}  // namespace kjit::models
