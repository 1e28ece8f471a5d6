#pragma once

#include "../common/standing.cuh"
#include "projection.cuh"

namespace kjit::device::megakernel {

/// For a lone token's ballot.
inline void keep_best(const Block& block, u64 own) {
  const u64 best = best_in_warp(own);
  if (lane_index() == 0) block.shared.best[block.warp] = best;
}

/// Stores the logits, unless the entry before has `screened` them.
template <class Spec, class Weights, class Source>
struct Head : Weights, Source {
  KJIT_CONSTANT Phase name{Spec::name};

  void load(Block& block) const {
    if (!Spec::screened || !block.p.greedy) load_matrix<Spec, Weights>(block, *this);
  }

  void work(Block& block) const {
    if (Spec::screened && block.p.greedy) return;
    u64 best = 0;
    Product<Spec, Weights, Source>{block, *this, *this}.run([&](const OwnOutputs& own) {
      const int row = own.wanted ? block.p.tokens[own.token].logits_row : unwanted;
      return [&block, &best, row, first = own.first](Array<float, 4> logits) {
        if (row == unwanted) return;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          logits[e] = Spec::Score::apply({}, logits[e]);
          if (first + e < Spec::vocabulary) best = max(best, standing(logits[e], first + e));
        }
        Four<float>::round(logits).store_if(true, block.p.logits + i64{row} * Spec::logits_pitch + first);
      };
    });
    if constexpr (lone_token) keep_best(block, best);
  }
};

}  // namespace kjit::device::megakernel
