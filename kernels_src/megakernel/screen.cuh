// The head for a lone token of which only the best successor is wanted. A copy in INT8 gives each row's logit
// a floor and a ceiling. The rows whose ceiling reaches the highest floor are scored again, to the bits that
// `Head` would give. The others keep their ceilings, so the logits' argmax is the true one.
#pragma once

#include "../common/finite.cuh"
#include "head.cuh"

namespace kjit::device::megakernel {

template <class Spec>
struct ScreenScratch {
  KJIT_CONSTANT int thread_fours = screened_rows / (4 * worker_threads);

  static ScreenScratch& of(const Block& block) { return block.scratch<ScreenScratch, Spec::screen_offset>(); }

  bf16 inputs[padded_inputs<Spec>];
  float sums[workers][strip_rows / 2];
  u16 rows[screened_rows];  // that could win
  int count;
  float length;  // of the inputs
};

/// A source that also leaves its inputs as plain weights take them, and their length.
template <class Spec, class Source>
struct Measured : Source {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    struct Both {
      void store(u32 first, const Four<bf16>& four) const {
        given.store(first, four);
        plain.store(first, four);
        squares += sum_of_squares(four);
      }

      Row given;
      InputRow<true> plain;
      float& squares;
    };
    auto& scratch = ScreenScratch<Spec>::of(team.block);
    float squares = 0;
    pad<Spec>(team, scratch.inputs);
    Source::gather(team, Both{inputs, {scratch.inputs}, squares});
    squares = team.sum(squares, 1);
    if (team.thread == 0) scratch.length = sqrtf(squares) + 0x1p-50F;  // for the squares that vanished
  }
};

template <class Spec, class Weights, class Source>
struct Screen : Weights, Measured<Spec, Source>, ScreenOperands {
  KJIT_CONSTANT Phase name{Spec::name};

  void load(Block& block) const {
    if (block.p.greedy) load_matrix<Spec, Weights>(block, *this);
  }

  void work(Block& block) const {
    if (!block.p.greedy) return;
    const u32 floor = highest_floor(block, bound_logits(block));
    const Share share = Share::of(Spec::vocabulary, Spec::outputs_per_block, block_index());
    u64 best = 0;
#pragma unroll 1
    for (int done = 0; done < share.count; done += screened_rows) {
      const int count = list_rivals(block, {share.first + done, share.count - done}, floor);
#pragma unroll 1
      for (int first = 0; first < count; first += strip_rows / 2)
        best = max(best, rescore(block, share.first + done, {first, count - first}));
    }
    keep_best(block, best);
  }

 private:
  using Scratch = ScreenScratch<Spec>;

  /// In the order of the numbers.
  static u32 rank_of(float logit) { return standing(logit, 0) >> 32; }

  static float* logits(const Block& block) {
    return block.p.logits + i64{block.p.tokens[0].logits_row} * Spec::logits_pitch;
  }

  /// Stores the ceilings, and gives the thread's highest floor.
  u32 bound_logits(Block& block) const {
    u32 floor = 0;
    Product<Spec, Weights, Measured<Spec, Source>>{block, *this, *this}.run([&](const OwnOutputs& own) {
      return [&block, &floor, own, errors = Four<float>::at(bounds, own.first)](Array<float, 4> scores) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const float slack = errors[e] * Scratch::of(block).length + 0x1p-80F;
          // A cap rises with its score but for its last bits.
          const auto moved = [&](float way) {
            const float logit = Spec::Score::apply({}, scores[e] + way * slack);
            return logit + way * fabsf(logit) * 0x1p-20F;
          };
          const bool holds = fabsf(scores[e]) + slack < 0x1p100F;  // with no NaN, and no sum that overflowed
          if (holds && own.wanted && own.first + e < Spec::vocabulary) floor = max(floor, rank_of(moved(-1)));
          scores[e] = holds ? moved(1) : infinity();
        }
        Four<float>::round(scores).store_if(own.wanted, logits(block) + own.first);
      };
    });
    return floor;
  }

  static u32 highest_floor(Block& block, u32 own) {
    const Team<worker_threads> team{block, 0, true};
    Packet* places = block.p.channels[floors_channel];
    const u64 of_block = team.largest(own);
    if (team.thread == 0) send(places + 2 * block_index(), block.phase, of_block);
    const auto all = receive<u64, ceil_div(Config::blocks, worker_threads)>(block.p, block.phase, [&](int i) {
      const int sender = i * worker_threads + team.thread;
      return sender < Config::blocks ? places + 2 * sender : nullptr;
    });
#pragma unroll
    for (const u64 floor : all.values) own = max(own, static_cast<u32>(floor));
    sync_workers();
    return team.largest(own);
  }

  /// Among the first `screened_rows` of these. Gives their count.
  static int list_rivals(const Block& block, Share rows, u32 floor) {
    Scratch& scratch = Scratch::of(block);
    const auto first_of = [thread = fresh_thread()](int i) -> int {
      return 4 * (i * worker_threads + thread);
    };
    Array<Four<float>, Scratch::thread_fours> ceilings;
#pragma unroll
    for (int i = 0; i < ceilings.size; ++i)
      ceilings[i] = Four<float>::at(logits(block), rows.first + (first_of(i) < rows.count ? first_of(i) : 0));
    sync_workers();
    if (threadIdx.x == 0) scratch.count = 0;
    sync_workers();
#pragma unroll
    for (int i = 0; i < 4 * ceilings.size; ++i) {
      const int row = first_of(i / 4) + i % 4;
      if (row < rows.count && rank_of(ceilings[i / 4][i % 4]) >= floor)
        scratch.rows[atomicAdd(&scratch.count, 1)] = row;
    }
    sync_workers();
    return scratch.count;
  }

  /// Up to eight of the listed rows, one for each quad. Gives its standing.
  u64 rescore(const Block& block, int first_row, Share listed) const {
    Scratch& scratch = Scratch::of(block);
    const int lane = fresh_lane();
    const int row = first_row + scratch.rows[listed.first + min(lane / 4, listed.count - 1)];
    const u32* own = static_cast<const u32*>(exact) + i64{row} * (Spec::inputs / 2) + lane % 4;
    StripSums sums{};
#pragma unroll 4
    for (int piece = 0; piece < Pass<Spec>::pieces; ++piece) {
      const int first = piece * piece_inputs + block.warp * slice_inputs;
      PlainSlice<true> slice;
#pragma unroll
      for (int i = 0; i < slice_inputs / 8; ++i) {
        const bool exists = Spec::inputs % piece_inputs == 0 || first + 8 * i < Spec::inputs;
        slice.pair(0, i) = exists ? __ldg(own + first / 2 + 4 * i) : 0;
      }
      if (Pass<Spec>::has_slice(piece, block.warp))
        slice.add_product(sums, read_slice([&](int /*tile*/) { return scratch.inputs + first; }, lane));
    }
    if (lane % 4 == 0) scratch.sums[block.warp][lane / 4] = sums[0][0];
    sync_workers();
    Array<float, workers> terms;
#pragma unroll
    for (int warp = 0; warp < workers; ++warp) terms[warp] = scratch.sums[warp][lane / 4];
    const float logit = Spec::Score::apply({}, halving_sum(terms));
    if (block.warp == 0 && lane % 4 == 0 && lane / 4 < listed.count) logits(block)[row] = logit;
    sync_workers();
    return standing(logit, row);
  }
};

}  // namespace kjit::device::megakernel
