// The ring that weights and keys pass through. Its stages differ in size, and both sides know each one's.
#pragma once

#include "../matrix/ring.cuh"
#include "params.h"

namespace kjit::device::megakernel {

/// A stage's barriers, by its number. Those of the stages before the first have ended.
template <class Signal>
class RingPlace {
 public:
  RingPlace(u32 barriers, u32 memory) : barriers_{barriers}, memory_{memory} {}

  void initialize() const {
    if (threadIdx.x >= ring_slots) return;
    full(threadIdx.x).initialize(warp_size);
    empty(threadIdx.x).initialize(worker_threads);
  }

 protected:
  Signal full(u32 stage) const { return {barriers_ + 16 * (stage % ring_slots)}; }
  Signal empty(u32 stage) const { return {barriers_ + 16 * (stage % ring_slots) + 8}; }
  static u32 lap(u32 stage) { return stage / ring_slots % 2; }

  /// Gives the next stage's address. It starts the ring again if it would not fit the end.
  u32 advance(int bytes) {
    if (offset_ + bytes > Config::ring_bytes) offset_ = 0;
    offset_ += bytes;
    return memory_ + offset_ - bytes;
  }

  u32 barriers_;
  u32 memory_;
  int offset_ = 0;
  u32 next_ = 0;
};

/// The workers' side. Their waits need no bound, since a loader's would run out too.
class RingReader : public RingPlace<Barrier> {
 public:
  using RingPlace::RingPlace;

  template <int Bytes>
  TakenStage take() {
    full(next_).wait(lap(next_));
    return {advance(Bytes), static_cast<int>(next_++)};
  }

  /// By each thread, when it has read all that it needs.
  void release(const TakenStage& stage) const { empty(stage.index).arrive(); }
};

/// The loaders' side. One warp would take as long over a stage as memory does, so they take turns.
class RingFiller : public RingPlace<BoundedBarrier> {
  // Loads under way queue ahead of what the blocks send each other, so a block has few unless its workers are
  // about to run dry.
  KJIT_CONSTANT int few_stages = 2;
  KJIT_CONSTANT int many_stages = 5;

  /// No barrier can then be a lap ahead of a loader that waits for it.
  KJIT_CONSTANT int most_stages = ring_slots / 2;

 public:
  using RingPlace::RingPlace;

  /// In this warp's turn, it waits for room and calls `load(Stage)`, in which each thread must arrive.
  template <int Bytes, class Load>
  void fill(const Load& load) {
    const int before = offset_;
    const u32 address = advance(Bytes);
    travelled_ += offset_ - before + (offset_ - Bytes < before ? Config::ring_bytes : 0);
    if (next_ % loaders == turn_) {
      await_room();
      await_memory<larger(smaller((Config::many_bytes + Bytes / 2) / Bytes, many_stages), few_stages)>();
      load(Stage{address, full(next_)});
      __syncwarp();
    }
    if (lane_index() == next_++ % ring_slots) slot_start_ = travelled_ - Bytes;
  }

 private:
  /// The workers release stages in order, so only the latest that is in the way counts.
  void await_room() const {
    Barrier{empty(next_)}.wait(lap(next_ - ring_slots));  // long over, but PTX wants each phase waited for
    const int clear = __popc(__ballot_sync(all_lanes, travelled_ - slot_start_ <= Config::ring_bytes));
    const u32 in_the_way = next_ - min(clear + 1, most_stages);
    empty(in_the_way).wait(lap(in_the_way));
    // A release can overtake the reads before it, while polls hold them up. This keeps the copy behind them.
    order_for_products();
  }

  template <int Many>
  void await_memory() const {
    full(next_ - Many).wait(lap(next_ - Many));
    const bool starving = empty(next_ - Many - 1).has_ended(lap(next_ - Many - 1));
    if (!starving) full(next_ - few_stages).wait(lap(next_ - few_stages));
  }

  u32 turn_ = warp_index() % loaders;

  // In bytes, along the ring as if it were unrolled. Each thread remembers one slot's start.
  u32 travelled_ = Config::ring_bytes;
  u32 slot_start_ = 0;
};

}  // namespace kjit::device::megakernel
