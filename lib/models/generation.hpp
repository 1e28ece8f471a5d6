// What a model's folder says of generating: where a text ends, and how its makers draw tokens.
#pragma once

#include <vector>

#include "core/files.hpp"

namespace kjit::models {

/// Those of the config, the generation config and the tokenizer, in order.
std::vector<int> read_end_tokens(const fs::path& folder);

/// With transformers' defaults for what is left out.
struct SamplingDefaults {
  static SamplingDefaults load(const fs::path& folder);

  bool do_sample = false;
  double temperature = 1;
  int top_k = 50;
  double top_p = 1;
  std::vector<std::string> unserved;  // the keys of settings that kjit cannot follow
};

}  // namespace kjit::models
