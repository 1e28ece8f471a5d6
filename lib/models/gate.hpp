// The parity gate: records what a decoder does, and holds a later one to it.
#pragma once

#include <kjit/models/decoder.hpp>

#include "models/corpus.hpp"

namespace kjit::models {

/// Fills in each item's greedy tokens and top logits. If the corpus has no bound, it also gets twice the
/// largest difference between a prompt's logits by prefill and by steps, or 1/64 of the largest logit if that
/// is more.
void record(Decoder& decoder, Corpus& corpus, bool compare_with_steps);

enum class GateMode { exact, changed_kernel };

struct Verdict {
  std::string failure;  // the first prompt and step that differ; empty if none does
  int steps = 0;
  double largest_error = 0;  // of the stored logits
};

/// Feeds the stored tokens.
Verdict check(Decoder& decoder, const Corpus& corpus, GateMode mode);

}  // namespace kjit::models
