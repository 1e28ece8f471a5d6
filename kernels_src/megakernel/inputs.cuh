// Ways to bring the previous phase's results into `Shared::inputs`. All workers call `gather`, and once they
// have met, `scale` gives what the product's results are still to be multiplied by.
#pragma once

#include "exchange.cuh"

namespace kjit::device::megakernel {

/// Stores `change(four, prepared)` for each four elements, where `prepared` is `prepare(their index)`, which
/// is called before the wait.
template <int Width, class Prepare, class Change>
void gather_vector(Block& block, const Packet* channel, const Prepare& prepare, const Change& change) {
  constexpr int fours = Width / 4;
  constexpr int rounds = ceil_div(fours, 9 * worker_threads);
  constexpr int each = ceil_div(fours, rounds * worker_threads);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const auto index_of = [&](int i) {
      return (round * each + i) * worker_threads + threadIdx.x % worker_threads;
    };
    Array<decltype(prepare(0)), each> prepared;
#pragma unroll
    for (int i = 0; i < each; ++i) prepared[i] = prepare(min(index_of(i), fours - 1));
    const auto got = receive<each>(block.p, block.phase - 1, [&](int i) {
      return four_at(channel, 4 * index_of(i), index_of(i) < fours);
    });
#pragma unroll
    for (int i = 0; i < each; ++i) {
      if (index_of(i) < fours) block.shared.inputs[index_of(i)] = change(got[i], prepared[i]);
    }
  }
  __syncwarp();
}

template <int Width>
struct PlainInputs {
  void gather(Block& block) const {
    gather_vector<Width>(
        block, channel, [](int /*index*/) { return 0; }, [](Four four, int /*nothing*/) { return four; });
  }

  static float scale(const Block& /*block*/) { return 1; }

  const Packet* channel;
};

/// The hidden state under an RMS norm. Dividing by the RMS is left to the results, so nothing waits for it.
struct NormedHidden {
  void gather(Block& block) const {
    float squares = 0;
    gather_vector<Config::hidden>(
        block, block.p.channels.hidden,
        [&](int index) { return __ldg(static_cast<const Four*>(weight) + index); },
        [&](Four four, Four its_weights) {
          Array<float, 4> x = widen(four);
          const Array<float, 4> w = widen(its_weights);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            squares += x[i] * x[i];
            x[i] *= Config::one_plus ? 1 + w[i] : w[i];
          }
          return narrow(x);
        });
    squares = group_sum<warp_size>(squares);
    if (lane() == 0) block.shared.squares[block.warp] = squares;
  }

  static float scale(const Block& block) {
    Array<float, workers> squares;
#pragma unroll
    for (int warp = 0; warp < workers; ++warp) squares[warp] = block.shared.squares[warp];
    return inverse_rms_of<Config::hidden>(halving_sum(squares), Config::epsilon);
  }

  const void* weight;
};

}  // namespace kjit::device::megakernel
