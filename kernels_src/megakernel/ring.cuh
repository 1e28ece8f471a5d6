// The ring that weights and keys pass through. Every thread of either side arrives at its barriers.
#pragma once

#include "../matrix/ring.cuh"
#include "params.h"

namespace kjit::device::megakernel {

class StreamRing : FixedRing<Config::stages, stage_bytes, BoundedBarrier> {
  // Loads under way queue ahead of what the blocks send each other, so a block has few unless its workers are
  // about to run dry.
  KJIT_CONSTANT int few_loads = 2;
  KJIT_CONSTANT int many_loads = 5;
  static_assert(many_loads + 1 < least_stages);

 public:
  StreamRing(u32 barriers, u32 stages) : BasicRing{{}, barriers, stages} {}

  void initialize() const { initialize_for(warp_size, worker_threads); }

  /// Waits until the loading warp may fill the next stage.
  Stage claim() {
    empty(index_).wait(parity_ ^ 1);
    full(earlier(many_loads)).wait(parity_of(many_loads));
    const bool starving = empty(earlier(many_loads + 1)).has_ended(parity_of(many_loads + 1));
    if (!starving) full(earlier(few_loads)).wait(parity_of(few_loads));
    const Stage stage{address(), full(index_)};
    advance();
    return stage;
  }

  using BasicRing::take;

  void release(int index) const { empty(index).arrive(); }

 private:
  // Of the stage so many before the next. Its barriers pass while there is no such stage.
  int earlier(int distance) const { return index_ - distance + (distance > index_ ? Config::stages : 0); }
  u32 parity_of(int distance) const { return parity_ ^ (distance > index_); }
};

}  // namespace kjit::device::megakernel
