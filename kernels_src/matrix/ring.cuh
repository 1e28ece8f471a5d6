// Stages of shared memory that loaders fill and groups drain, each side at its own pace.
#pragma once

#include "stage.cuh"

namespace kjit::device {

struct TakenStage {
  u32 address;
  int index;
};

/// One thread's place in the ring. `Shape` has a Schedule's `stages`, `stage_bytes` and `paired`.
template <class Shape, class Signal = Barrier>
class BasicRing {
 public:
  KJIT_CONSTANT bool takes_turns = false;

  BasicRing(Shape shape, u32 barriers, u32 stages, int rank = 0)
      : shape_{shape}, barriers_{barriers}, stages_{stages}, rank_{rank} {}

  /// By the whole block.
  void initialize(int draining_warps, int fillers = loading_threads) const {
    initialize_for(fillers, hopper ? draining_warps << shape_.paired : draining_warps * warp_size);
  }

  /// Waits for a free stage, into which `load(Stage)` must put just these `bytes`.
  template <class Load>
  void fill(int bytes, const Load& load) {
    empty(index_).wait(parity_ ^ 1);
    if constexpr (hopper) full(index_).arrive_expecting(bytes);
    load(Stage{address(), full(index_), (index_ & 1) == rank_});
    if constexpr (!hopper) full(index_).arrive_after_copies();
    advance();
  }

  /// Waits for a free stage, whose arrivals are then the caller's to make.
  Stage claim() {
    empty(index_).wait(parity_ ^ 1);
    const Stage stage{address(), full(index_), true};
    advance();
    return stage;
  }

  /// A block must stay while its copies are under way, and while its partner may still signal to it.
  void finish_filling() {
    if constexpr (!hopper) finish_copies();
    for (int i = 0; hopper && shape_.paired && i < shape_.stages; ++i, advance())
      empty(index_).wait(parity_ ^ 1);
  }

  /// Waits for the next full stage.
  TakenStage take() {
    full(index_).wait(parity_);
    const TakenStage taken{address(), index_};
    advance();
    return taken;
  }

  /// By each thread, when it has read all that it needs of a stage. On Hopper, the wait for the products has
  /// brought a warp together, so one thread speaks for it.
  void release(int index) const {
    const int lane = lane_index();
    if constexpr (hopper) {
      if (shape_.paired && lane == 0) empty(index).arrive_in_block(rank_ ^ 1);
    }
    if (!hopper || lane == 0) empty(index).arrive();
  }

 protected:
  /// A warp's threads would only take turns, so each warp has stages of its own.
  void initialize_for(int fillers, int drainers) const {
#pragma unroll 1
    for (int index = warp_index(); index < shape_.stages; index += blockDim.x / warp_size) {
      if (!elected()) continue;
      full(index).initialize(fillers);
      empty(index).initialize(drainers);
    }
  }

  Signal full(int index) const { return {barriers_ + 16 * index}; }
  Signal empty(int index) const { return {barriers_ + 16 * index + 8}; }
  u32 address() const { return stages_ + index_ * shape_.stage_bytes; }

  void advance() {
    if (++index_ < shape_.stages) return;
    index_ = 0;
    parity_ ^= 1;
  }

  Shape shape_;
  u32 barriers_;
  u32 stages_;
  int rank_;
  int index_ = 0;
  u32 parity_ = 0;
};

using Ring = BasicRing<const Schedule&>;

/// For two groups that take its jobs in turn, each with all of a job's stages. One's epilogue then runs
/// beside the other's products.
class AlternatingRing : public Ring {
 public:
  KJIT_CONSTANT bool takes_turns = true;

  using Ring::Ring;

  /// Says whether the block's next job is this group's, and if so waits until the other has all its stages.
  /// Sooner than that, a stage's barrier could be more than a phase behind.
  bool begin_job(int group, bool is_last) {
    const int number = jobs_++;
    if (number % 2 != group) {
      const int ahead = index_ + shape_.steps;
      index_ = ahead % shape_.stages;
      parity_ ^= ahead / shape_.stages % 2;
      return false;
    }
    if (number > 0) asm volatile("bar.sync %0, %1;" ::"r"(3 + group), "n"(2 * group_threads) : "memory");
    steps_left_ = is_last ? 0 : shape_.steps;
    return true;
  }

  TakenStage take() {
    const TakenStage stage = Ring::take();
    if (--steps_left_ == 0)
      asm volatile("bar.arrive %0, %1;" ::"r"(3 + jobs_ % 2), "n"(2 * group_threads) : "memory");
    return stage;
  }

 private:
  int jobs_ = 0;
  int steps_left_ = 0;  // until the other group's turn
};

template <int Stages, int Bytes, bool Paired = false>
struct FixedRingShape {
  KJIT_CONSTANT int stages = Stages;
  KJIT_CONSTANT int stage_bytes = Bytes;
  KJIT_CONSTANT int paired = Paired;
};

template <int Stages, int Bytes, class Signal = Barrier>
using FixedRing = BasicRing<FixedRingShape<Stages, Bytes>, Signal>;

}  // namespace kjit::device
