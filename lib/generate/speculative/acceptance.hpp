#pragma once

#include <algorithm>

namespace kjit::models {

/// How often drafts have lately been accepted: a step's first, and those that follow accepted ones. It fades
/// towards a prior, so drafts that have failed are tried again.
class Acceptance {
 public:
  /// The prior counts for so many drafts.
  double chance(bool is_first, double prior, double weight) const {
    const Counts& own = is_first ? first_ : later_;
    return (own.accepted + prior * weight) / (own.tried + weight);
  }

  void fade(double kept) {
    for (Counts* own : {&first_, &later_}) *own = {own->accepted * kept, own->tried * kept};
  }

  void count_token() { fade(0.995); }

  /// Those after the first that failed say nothing.
  void learn(int drafts, int accepted) {
    first_ = {first_.accepted + std::min(accepted, 1), first_.tried + 1};
    later_ = {later_.accepted + std::max(accepted - 1, 0), later_.tried + std::min(accepted, drafts - 1)};
  }

 private:
  struct Counts {
    double accepted = 0;
    double tried = 0;
  };

  Counts first_;
  Counts later_;
};

}  // namespace kjit::models
