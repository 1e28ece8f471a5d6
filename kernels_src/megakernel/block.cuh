// What a block's threads carry from phase to phase.
#pragma once

#include "../common/four.cuh"
#include "ring.cuh"
#include "shapes.cuh"

namespace kjit::device::megakernel {

struct Shared {
  u8 stages[Config::stages][stage_bytes];
  float sums[workers][pass_rows];
  alignas(16) u8 scratch[Config::scratch_bytes];
  u64 barriers[Config::stages][2];
  u64 step_done;
  u64 token_chosen;
  u64 best[workers];
  Array<float, workers> squares[2];
  int token;
  Word phases[Config::list_words];
};

inline void sync_workers() { sync_threads_at<1, worker_threads>(); }

struct Block {
  Block(const Params& params, Shared& memory)
      : p{params}, shared{memory}, ring{shared_address(shared.barriers), shared_address(shared.stages)} {}

  /// Every block runs every phase, whether it has a share of it or not.
  template <class Work>
  void run(Phase name, const Work& work) {
    ++phase;
    if (traces_) span_->phase = name;
    mark(&Span::begin);
    work();
    mark(&Span::end);
    span_ += Config::blocks;
  }

  void mark(u64 Span::*moment) const {
    // A warp runs on past a barrier until it next touches memory, hence the first store.
    if (traces_)
      asm volatile(
          "{ .reg .u64 t; st.volatile.global.u64 [%0], 0; mov.u64 t, %%globaltimer; st.volatile.global.u64 "
          "[%0], t; }" ::"l"(&(span_->*moment)));
  }

  /// A phase's own memory.
  template <class T>
  T& scratch() const {
    static_assert(sizeof(T) <= sizeof shared.scratch);
    return *reinterpret_cast<T*>(shared.scratch);
  }

  /// A projection's, in the same place.
  Four<bf16>* inputs() const { return reinterpret_cast<Four<bf16>*>(shared.scratch); }

  // Between steps, the workers and the loading warp wait for each other.
  BoundedBarrier step_done() const { return {shared_address(&shared.step_done)}; }
  BoundedBarrier token_chosen() const { return {shared_address(&shared.token_chosen)}; }

  const Params& p;
  Shared& shared;
  StreamRing ring;
  int warp = warp_index();
  int position = p.position;
  u32 phase = p.last_phase;
  float2 residual{};  // this thread's pair of the block's share of the hidden state

 private:
  bool traces_ = p.timeline != nullptr && threadIdx.x == 0;
  Span* span_ = p.timeline + block_index();
};

}  // namespace kjit::device::megakernel
