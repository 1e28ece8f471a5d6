// What a model's folder says of generating: where a text ends, and how its makers draw tokens.
#pragma once

#include <vector>

#include "core/files.hpp"
#include "model/sampling_options.hpp"

namespace kjit::models {

/// Those of the config, the generation config and the tokenizer, in order.
std::vector<int> read_end_tokens(const fs::path& folder);

/// The settings that generation_config.json has.
struct SamplingDefaults {
  static SamplingDefaults load(const fs::path& folder);

  /// What transformers draws with when it samples.
  SamplingOptions as_transformers() const;

  bool do_sample = false;
  SamplingOptions options;
  std::optional<int> max_new_tokens;
  std::vector<std::string> unserved;  // the keys of all else
};

}  // namespace kjit::models
