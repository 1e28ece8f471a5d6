// The numbers that shape a draw, listed once. C, Python, the command and generation_config.json take them
// from here.
#pragma once

#include <cmath>
#include <map>
#include <string>

#include <kjit/models/sampling.hpp>

#include "core/fail.hpp"

namespace kjit::models {

/// Calls `visit(name, help, member of each struct...)`.
void for_each_sampling_option(const auto& visit, auto&... structs) {
  visit("temperature", "0, the default, is greedy", structs.temperature...);
  visit("top_k", "Draw from this many tokens; 0 or -1 for all", structs.top_k...);
  visit("top_p", "Draw from the fewest tokens with this probability", structs.top_p...);
  visit("min_p", "Draw from the tokens with this share of the likeliest's probability", structs.min_p...);
  visit("repetition_penalty", "Divides the logit of a token in the context", structs.repetition_penalty...);
  visit("presence_penalty", "Is taken from the logit of a generated token", structs.presence_penalty...);
  visit("frequency_penalty", "Likewise, for each time", structs.frequency_penalty...);
}

/// Some of them, by name.
using SamplingOptions = std::map<std::string, double>;

void apply_options(const SamplingOptions& options, auto& settings) {
  const auto apply = [&]<class T>(const char* name, const char* /*help*/, T& member) {
    const auto found = options.find(name);
    if (found == options.end()) return;
    const double value = found->second;
    if (std::integral<T> && !(std::abs(value) <= INT32_MAX && value == std::trunc(value)))
      fail("{}: expected a count, got {}", name, value);
    member = static_cast<T>(value);
  };
  for_each_sampling_option(apply, settings);
}

}  // namespace kjit::models
