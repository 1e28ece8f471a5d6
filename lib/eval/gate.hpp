// The parity gate: records what a decoder does, and holds a later one to it.
#pragma once

#include <kjit/models/decoder.hpp>

#include "eval/corpus.hpp"

namespace kjit::models {

/// E: twice the largest `difference` between logits by prefill and by steps, held between 1/64 and 1/8 of the
/// largest logit, so that a broken kernel cannot widen its own bound. Throws if the difference itself is
/// more.
double bound_for(double largest_logit, double difference);

/// Fills in each item's greedy tokens and top logits, and the bound if the corpus has none.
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
