#pragma once

#include "generate/pass_cost.hpp"
#include "generate/speculative/drafter.hpp"

namespace kjit::models {

/// Decides how many drafts each task gets: those that make a step's expected tokens a second the most.
class DraftBudget {
 public:
  /// With `always`, all get as many as they can have.
  DraftBudget(const ModelConfig& target, const CacheLayout& layout, const Drafter& drafter, bool always)
      : cost_{target, layout.dtype}, drafter_{drafter}, always_{always} {}

  struct Claim {
    const Task* task;
    int most;
    std::span<const float> chances{};  // the drafter's own, of drafts that it has made already
    int count = 0;
  };

  /// Of a step without its drafts.
  struct Load {
    int tokens;
    double keys;
  };

  /// Fills in their counts, which come to at most `spare`.
  void share(std::span<Claim> claims, const Load& load, int spare) const;

  /// Whether a task that runs alone would get any.
  bool is_due(const Task& task, int most) const;

  void learn(Task& task, int drafts, int accepted);

  /// At this pace, drafts that always fail take about a hundredth of the time.
  void count_tokens(std::size_t tokens) { of_all_.fade(std::pow(0.999, tokens)); }
  void forget() { of_all_ = {}; }

 private:
  double chance_of_next(const Claim& claim) const;

  const PassCost cost_;
  const Drafter& drafter_;
  const bool always_;
  Acceptance of_all_;
};

}  // namespace kjit::models
