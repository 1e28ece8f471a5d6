// What a model's folder says of generating: where a text ends, and how its makers draw tokens.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "core/files.hpp"

namespace kjit::models {

/// Those of the config, the generation config and the tokenizer, in order.
std::vector<int> read_end_tokens(const fs::path& folder);

/// The settings that generation_config.json has.
struct SamplingDefaults {
  static SamplingDefaults load(const fs::path& folder);

  /// What transformers draws with when it samples.
  std::tuple<double, int, double> as_transformers() const {
    return {temperature.value_or(1), top_k.value_or(50), top_p.value_or(1)};
  }

  /// The keys that a Decoder cannot follow, which is all but those three.
  std::vector<std::string> unserved_by_decoder() const;

  bool do_sample = false;
  std::optional<double> temperature;
  std::optional<int> top_k;
  std::optional<double> top_p;
  std::optional<int> max_new_tokens;
  std::map<std::string, double> others;  // that a Scheduler takes, where they ask for something
  std::vector<std::string> unserved;     // the keys of all else
};

}  // namespace kjit::models
