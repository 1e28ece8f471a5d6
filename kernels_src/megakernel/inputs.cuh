// Ways for all workers to bring the previous phase's results into `Block::inputs`.
#pragma once

#include "../common/norm.cuh"
#include "exchange.cuh"

namespace kjit::device::megakernel {

inline float sum_of_squares(const Four<bf16>& x) {
  return x[0] * x[0] + x[1] * x[1] + (x[2] * x[2] + x[3] * x[3]);
}

/// A thread's part of a vector: every `worker_threads`th four elements, `Count` times from some turn on.
template <int Width, int Count = ceil_div(Width / 4, worker_threads)>
struct VectorPart {
  using Fours = Array<Four<bf16>, Count>;

  int index(int i) const { return (first_turn + i) * worker_threads + threadIdx.x % worker_threads; }
  bool has(int i) const { return index(i) < Width / 4; }

  Fours read(const void* vector) const {
    Fours fours{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (has(i)) fours[i] = Four<bf16>::at(vector, 4 * index(i));
    }
    return fours;
  }

  /// What was sent so many phases ago.
  Fours receive_from(const Block& block, int channel, int age = 1) const {
    return receive<Four<bf16>, Count>(block.p, block.phase - age,
                                      [&](int i) { return four_at(block, channel, 4 * index(i), has(i)); });
  }

  void send_to(const Block& block, int channel, const Fours& fours) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (has(i)) send(four_at(block, channel, 4 * index(i)), block.phase, fours[i]);
    }
  }

  void store(Block& block, const Fours& fours) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (has(i)) block.inputs()[index(i)] = fours[i];
    }
  }

  int first_turn = 0;
};

template <class Spec>
struct PlainInputs {
  KJIT_CONSTANT int turns = ceil_div(Spec::inputs / 4, worker_threads);
  KJIT_CONSTANT int at_once = ceil_div(turns, ceil_div(turns, 9));  // more would not fit the registers

  void gather(Block& block) const {
#pragma unroll 1
    for (int turn = 0; turn < turns; turn += at_once) {
      const VectorPart<Spec::inputs, at_once> part{turn};
      part.store(block, part.receive_from(block, Spec::from));
    }
  }
};

/// The RMS norm of a vector that all workers hold. `squares` is shared memory.
template <int Width, bool OnePlus, class Fours>
Fours normed(Fours fours, const Fours& weights, float epsilon, Array<float, workers>& squares, int warp) {
  float own = 0;
#pragma unroll
  for (const Four<bf16>& four : fours.values) own += sum_of_squares(four);
  own = group_sum<warp_size>(own);
  if (lane_index() == 0) squares[warp] = own;
  sync_workers();
  const float scale = inverse_rms_of<Width>(halving_sum(squares), epsilon);
#pragma unroll
  for (int i = 0; i < fours.size; ++i) {
    Array<float, 4> y;
#pragma unroll
    for (int e = 0; e < 4; ++e) y[e] = weighted<OnePlus>(fours[i][e], scale, weights[i][e]);
    fours[i] = Four<bf16>::round(y);
  }
  return fours;
}

/// The hidden state under an RMS norm.
template <class Spec>
struct NormedHidden : NormOperands {
  using Part = VectorPart<Spec::inputs>;

  void gather(Block& block) const {
    gather_from(block, [&] { return Part{}.receive_from(block, hidden_channel); });
  }

  template <class Hidden>
  void gather_from(Block& block, const Hidden& hidden) const {
    const Part part;
    const auto weights = part.read(norm);
    const auto state = hidden();
    if (Spec::carried_to != no_channel && block_index() == 0) part.send_to(block, Spec::carried_to, state);
    part.store(block, normed<Spec::inputs, Spec::one_plus>(state, weights, Spec::epsilon,
                                                           block.shared.squares[0], block.warp));
  }
};

/// The same, once the last projection's outputs have had a norm of their own and been added to it. Only a
/// block that has all of them can do that, so the first carries the hidden state from one such phase to the
/// next.
template <class Spec>
struct NormedSum : NormedHidden<Spec>, PostNormOperands {
  void gather(Block& block) const {
    this->gather_from(block, [&] {
      const VectorPart<Spec::inputs> part;
      const auto weights = part.read(post_norm);
      auto state = part.receive_from(block, Spec::carried_from, Spec::carried_age);
      const auto terms =
          normed<Spec::inputs, Spec::post_one_plus>(part.receive_from(block, hidden_channel), weights,
                                                    Spec::post_epsilon, block.shared.squares[1], block.warp);
#pragma unroll
      for (int i = 0; i < state.size; ++i) {
        Array<float, 4> sum;
#pragma unroll
        for (int e = 0; e < 4; ++e) sum[e] = state[i][e] + terms[i][e];
        state[i] = Four<bf16>::round(sum);
      }
      return state;
    });
  }
};

}  // namespace kjit::device::megakernel
