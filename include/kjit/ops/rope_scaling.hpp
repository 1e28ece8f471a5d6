#pragma once

#include <vector>

#include <kjit/core/export.hpp>

namespace kjit {

/// Named as in a Hugging Face config's `rope_scaling`. The defaults are Llama 3.1's.
struct Llama3Scaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int original_max_position_embeddings = 8192;
};

/// A spec's `frequencies` for Llama 3's long context.
KJIT_API std::vector<double> llama3_frequencies(int rotary_dim, double theta,
                                                const Llama3Scaling& scaling = {});

/// Named as in a Hugging Face config's `rope_scaling`.
struct YarnScaling {
  double factor = 1;
  int original_max_position_embeddings = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
};

/// A spec's `frequencies` and `scale` for YaRN.
KJIT_API std::vector<double> yarn_frequencies(int rotary_dim, double theta, const YarnScaling& scaling);
KJIT_API double yarn_scale(const YarnScaling& scaling);

}  // namespace kjit
