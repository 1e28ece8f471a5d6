// Ways for all workers to bring the previous phase's results into `Shared::Vectors::inputs`.
#pragma once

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

  Fours receive_from(const Block& block, const Packet* channel) const {
    return receive<Four<bf16>, Count>(block.p, block.phase - 1,
                                      [&](int i) { return four_at(channel, 4 * index(i), has(i)); });
  }

  void store(Block& block, const Fours& fours) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (has(i)) block.shared.vectors.inputs[index(i)] = fours[i];
    }
  }

  int first_turn = 0;
};

template <int Width>
struct PlainInputs {
  KJIT_CONSTANT int turns = ceil_div(Width / 4, worker_threads);
  KJIT_CONSTANT int at_once = ceil_div(turns, ceil_div(turns, 9));  // more would not fit the registers

  void gather(Block& block) const {
#pragma unroll 1
    for (int turn = 0; turn < turns; turn += at_once) {
      const VectorPart<Width, at_once> part{turn};
      part.store(block, part.receive_from(block, channel));
    }
  }

  const Packet* channel;
};

/// The hidden state under an RMS norm.
struct NormedHidden {
  void gather(Block& block) const {
    const VectorPart<Config::hidden> part;
    VectorPart<Config::hidden>::Fours weights{};
#pragma unroll
    for (int i = 0; i < weights.size; ++i) {
      if (part.has(i)) weights[i] = Four<bf16>::at(weight, 4 * part.index(i));
    }
    auto fours = part.receive_from(block, block.p.channels.hidden);
    float squares = 0;
#pragma unroll
    for (const Four<bf16>& four : fours.values) squares += sum_of_squares(four);
    const float scale = inverse_rms_of<Config::hidden>(sum_over_workers(block, squares), Config::epsilon);
#pragma unroll
    for (int i = 0; i < fours.size; ++i) {
      Array<float, 4> y;
#pragma unroll
      for (int e = 0; e < 4; ++e) y[e] = weighted<Config::one_plus>(fours[i][e], scale, weights[i][e]);
      fours[i] = Four<bf16>::round(y);
    }
    part.store(block, fours);
  }

  static float sum_over_workers(Block& block, float value) {
    value = group_sum<warp_size>(value);
    if (lane_index() == 0) block.shared.squares[block.warp] = value;
    sync_workers();
    return halving_sum(block.shared.squares);
  }

  const void* weight;
};

}  // namespace kjit::device::megakernel
