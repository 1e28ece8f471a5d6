#pragma once

#include "../common/standing.cuh"
#include "projection.cuh"

namespace kjit::device::megakernel {

/// Stores the logits, and leaves each worker's best token in shared memory.
template <class Spec, class Inputs>
struct Head : Matrix, Inputs {
  KJIT_CONSTANT Phase name = Phase::head;

  void load(Block& block) const { load_matrix<ShapeOf<Spec>>(block, weight); }

  void work(Block& block) const {
    u64 best = 0;
    Projection<Spec, Inputs>{block, *this, bias}.run([&](int first) {
      return [&block, &best, first](float2 sums) {
        const float2 logits{soft_capped(sums.x, Spec::soft_cap), soft_capped(sums.y, Spec::soft_cap)};
        *reinterpret_cast<float2*>(block.p.logits + first) = logits;
        best = max(best, standing(logits.x, first));
        if (first + 1 < Spec::vocabulary) best = max(best, standing(logits.y, first + 1));
      };
    });
    best = best_in_warp(best);
    if (lane_index() == 0) block.shared.best[block.warp] = best;
  }
};

}  // namespace kjit::device::megakernel
