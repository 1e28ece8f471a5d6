// What a block's threads carry from phase to phase.
#pragma once

#include "../common/four.cuh"
#include "ring.cuh"
#include "shapes.cuh"

namespace kjit::device::megakernel {

struct Shared {
  KJIT_CONSTANT int widest_input = larger(larger(Config::hidden, Config::intermediate),
                                          larger(AttentionShape::outputs, DeltaShape::outputs));

  struct DeltaInputs {
    bf16 query[Config::key_dim];
    bf16 key[Config::key_dim];
    bf16 values[8];
    bf16 a[4];
    bf16 b[4];
  };

  struct Vectors {
    Four<bf16> inputs[widest_input / 4];
    alignas(16) DeltaInputs delta[workers];
  };

  struct Attention {
    AttentionShape::Heads::Exchange heads[AttentionShape::query_tiles + 2];  // then the key, and the value
    float records[attention_warps][AttentionShape::group][Config::record_floats];
  };

  u8 stages[Config::stages][stage_bytes];
  float sums[workers][pass_rows];
  union {
    Vectors vectors;
    Attention attention;
  };
  u64 barriers[Config::stages][2];
  u64 step_done;
  u64 token_chosen;
  u64 best[workers];
  Array<float, workers> squares;
  int next_token;
  Layer layers[Config::layers];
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
