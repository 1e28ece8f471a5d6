#pragma once

#include <algorithm>
#include <climits>

namespace kjit::models {

/// Stops drafting once it has cost more than it saved, for twice as many tokens each time.
class Backoff {
 public:
  bool is_paused() const { return pause_ > 0; }
  void count_token() { pause_ = std::max(pause_ - 1, 0); }

  void pause_for_good() { pause_ = INT_MAX; }

  /// In steps.
  void learn(double saved) {
    credit_ = std::min(credit_ + saved, most_credit);
    if (credit_ == most_credit) next_pause_ = least_pause;
    if (credit_ >= 0) return;
    // A costly failure waits longer, so that its share of the time is as small.
    pause_ = static_cast<int>(next_pause_ * std::max(-credit_, 1.0));
    next_pause_ = std::min(2 * next_pause_, most_pause);
    credit_ = 0;
  }

 private:
  static constexpr double most_credit = 8;  // or a good stretch would excuse a long bad one
  static constexpr int least_pause = 8;
  static constexpr int most_pause = 128;

  double credit_ = 0;
  int pause_ = 0;
  int next_pause_ = least_pause;
};

}  // namespace kjit::models
