// Log-probabilities under the logits as they came, by a block for each row.
#pragma once

#include "groups.cuh"
#include "histogram.cuh"

namespace kjit::device {

class LogProbs {
 public:
  explicit LogProbs(const SampleParams& p)
      : p_{p},
        logits_{RowLogits::raw(p, blockIdx.x)},
        own_{p.raw_groups},
        highest_{across_block(own_.best(), Larger{})} {
    float mass = 0;
#pragma unroll
    for (const Group& group : own_.values) mass += group.mass * share_of(group.best, highest_, 1);
    log_mass_ = logf(across_block(mass, Plus{}));
  }

  float of(int token) const {
    if (token == no_token) return impossible();
    const float logit = logits_[token];
    return (logit == highest_ ? 0 : logit - highest_) - log_mass_;
  }

  /// The n best tokens lie in the groups of the n best leaders, and a warp takes each of those.
  void store_top() const {
    constexpr int members = ceil_div(Config::vocabulary, groups * warp_size);
    const int leader = own_of_best([&](u64 limit) { return own_.standing_below(limit); });
    const int first = leader == no_token ? Config::vocabulary : leader % groups + lane_index() * groups;
    const auto logits = logits_.load<members>(first, warp_size * groups);
    const int token = own_of_best([&](u64 limit) {
      u64 best = 0;
#pragma unroll
      for (int i = 0; i < members; ++i) {
        const u64 own = standing(logits[i], first + i * warp_size * groups);
        if (own < limit) best = max(best, own);
      }
      return best;
    });
    const int place = threadIdx.x / warp_size;
    if (place >= p_.top_count || lane_index() != 0) return;
    p_.top_tokens.row<int>(blockIdx.x, 0)[place] = token;
    p_.top_log_probs.row<float>(blockIdx.x, 0)[place] = of(token);
  }

 private:
  /// Gives warp n the token with the nth best standing in the block. `below(limit)` is a thread's next best.
  template <class Below>
  int own_of_best(const Below& below) const {
    u64 own = 0;
    u64 limit = ~0ULL;
#pragma unroll 1
    for (int place = 0; place < p_.top_count; ++place) {
      limit = across_block(below(limit), Larger{});
      if (place == threadIdx.x / warp_size) own = limit;
    }
    return token_of(own);
  }

  const SampleParams& p_;
  RowLogits logits_;
  OwnGroups own_;
  float highest_;
  float log_mass_;
};

}  // namespace kjit::device
