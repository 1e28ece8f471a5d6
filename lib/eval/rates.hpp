// A model's speed on the GPU, by the wall clock.
#pragma once

#include <kjit/serving/scheduler.hpp>

namespace kjit::models {

struct Workload {
  int batch;
  int prompt;                             // tokens of each sequence
  int generate;                           // greedy steps after the first token
  std::optional<DecoderEngine> engine{};  // by default the faster
  DType cache_dtype = DType::bf16;
};

/// In tokens a second over all sequences. Each is the median of a few runs, after one to warm up.
struct Rates {
  double prefill;
  double decode;
  DecoderEngine engine = DecoderEngine::composed;
};

/// With no model, the drafts cost nothing to make.
struct TimedDrafter {
  std::optional<Model> model;
  std::optional<std::string> format;
};

/// Each step's tokens reach the host. With `drafts`, each step also makes and checks so many of each
/// sequence's, and the rate counts one token for it.
Rates measure_rates(const Model& model, const Workload& workload, int drafts = 0,
                    const TimedDrafter& drafter = {});

/// The seconds that so many greedy requests take if they come at once, after a few to warm up.
double measure_load(Scheduler& scheduler, const Workload& each, int requests);

/// For Scorer, on windows of this size.
double measure_scoring_rate(const Model& model, int window);

}  // namespace kjit::models
