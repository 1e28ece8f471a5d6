// A block's share of a matrix times the tokens' inputs.
#pragma once

#include "../common/snippet.cuh"
#include "inputs.cuh"

namespace kjit::device::megakernel {

template <class Spec, class Weights>
void load_matrix(Block& block, const Weights weights) {
  Pass<Spec>::for_each([&](Pass<Spec> whole) {
    whole.for_each_turn(block, [&](Pass<Spec> pass) {
#pragma unroll 1
      for (int piece = 0; piece < pass.pieces; piece += ceil_div(Spec::stage_pieces, pass.strips)) {
#pragma unroll 1
        for (int strip = 0; strip < pass.strips && pass.has_strip(strip); strip += Spec::stage_pieces)
          weights.load(block, pass, strip, piece);
      }
    });
  });
}

/// Where the workers' sums for a pass meet.
template <class Spec>
class SharedSums {
  KJIT_CONSTANT int strips = Pass<Spec>::strips;
  KJIT_CONSTANT int pitch = strips * strip_rows + 4;  // spreads the tokens over all banks

  using All = float[workers][Config::width][pitch];

 public:
  explicit SharedSums(const Block& block) : sums_{block.scratch<All, Spec::sums_offset>()} {}

  void store(const Array<StripSums, strips>& own, Pass<Spec> pass, int warp, int lane) const {
#pragma unroll
    for (int i = 0; i < 4 * token_tiles; ++i) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (pass.in_turns ? token != pass.token : token >= Config::width) continue;
#pragma unroll
      for (int strip = 0; strip < strips; ++strip)
        sums_[warp][token][strip * strip_rows + lane / 4 + i % 4 / 2 * 8] = own[strip][i / 4][i % 4];
    }
  }

  /// Of the gate's rows and then the up rows, if there are two halves.
  Array<float, 4> total(const OwnOutputs& own, int half) const {
    const int strip = own.in_pass / strip_rows * Pass<Spec>::halves + half;
    Array<Array<float, workers>, 4> terms;
#pragma unroll
    for (int warp = 0; warp < workers; ++warp) {
      const auto four =
          Four<float>::at(sums_[warp][own.token], strip * strip_rows + own.in_pass % strip_rows);
#pragma unroll
      for (int e = 0; e < 4; ++e) terms[e][warp] = four[e];
    }
    return {halving_sum(terms[0]), halving_sum(terms[1]), halving_sum(terms[2]), halving_sum(terms[3])};
  }

 private:
  All& sums_;
};

/// A worker takes `Spec::held` slices of weights into its registers, and then multiplies them. The first do
/// not wait for the inputs.
template <class Spec, class Weights, class Source>
class Product {
  using OwnPass = Pass<Spec>;
  using Slice = typename Weights::Slice;
  using OwnInputs = Inputs<Spec, Source>;
  using Sums = Array<StripSums, OwnPass::strips>;

  // A second layer of experts has the bias of each.
  KJIT_CONSTANT bool weighs_biases =
      Spec::biased && Spec::routed && Spec::matrix_outputs == Spec::outputs && !Spec::gated;
  using Biases = Array<Four<bf16>, weighs_biases ? Spec::parts : OwnPass::halves>;

  KJIT_CONSTANT int strips = OwnPass::strips;
  static_assert(Spec::depth * strips % Spec::held == 0 &&
                OwnPass::most_outputs / 4 * Config::width <= worker_threads);

 public:
  Product(Block& block, const Weights& weights, const Source& source)
      : block_{block}, weights_{weights}, source_{source} {}

  /// Calls `prepare(own)` early, to start any loads. Whole warps then give their outputs to what that
  /// returned.
  template <class Prepare>
  void run(const Prepare& prepare) {
    OwnInputs inputs{block_, lane_};
    OwnPass::for_each([&](OwnPass pass) {
      const OwnOutputs own{block_, pass.outputs};
      auto finish = prepare(own);
      const Biases biases = biases_of(own);
      const SharedSums<Spec> shared{block_};
      pass.for_each_turn(
          block_, [&](OwnPass turn) { shared.store(multiply(turn, inputs), turn, block_.warp, lane_); });
      sync_workers();
      if (OwnOutputs::any_in(block_.warp, pass.outputs)) finish(outputs_of(shared, own, biases));
      sync_workers();
    });
  }

 private:
  Sums multiply(OwnPass pass, OwnInputs& inputs) {
    Sums sums{};
    Array<Slice, Spec::held> held;
#pragma unroll 1
    for (int first = 0; first < pass.pieces; first += Spec::depth) {
      const auto exists = [&](int turn) {
        return pass.pieces % Spec::depth == 0 || first + turn < pass.pieces;
      };
      typename Slice::Operand x{};
#pragma unroll
      for (int batch = 0; batch < Spec::depth * strips; batch += Spec::held) {
#pragma unroll
        for (int i = batch; i < batch + Spec::held; i += Spec::stage_pieces) {
          if (exists(i / strips) && pass.has_strip(i % strips))
            Weights::take(block_, pass, i % strips, first + i / strips, lane_, &held[i - batch]);
        }
        if (batch == 0 && first == 0 && pass.first) await(inputs);
#pragma unroll
        for (int i = batch; i < batch + Spec::held; ++i) {
          const int turn = i / strips;
          const int strip = i % strips;
          if (!exists(turn) || !pass.has_slice(first + turn, block_.warp)) continue;
          if (strip == 0) x = within_part(inputs.slice(turn, first + turn), first + turn);
          // The sums of a strip that is not there go unread, and a branch would keep the others from
          // overlapping.
          if (!Spec::sparse || pass.has_strip(strip)) held[i - batch].add_product(sums[strip], x);
        }
#pragma unroll
        for (int i = batch; i < batch + Spec::held; ++i) {
          if (i % strips == strips - 1 && exists(i / strips))
            inputs.fetch_next(i / strips, first + i / strips, pass);
        }
      }
    }
#pragma unroll
    for (StripSums& total : sums.values) Slice::finish(total);
    return sums;
  }

  void await(OwnInputs& inputs) {
    block_.mark(&Span::has_weights);
    inputs.await(block_, source_);
    block_.mark(&Span::has_inputs);
  }

  /// A part's last slice may reach into the next one's inputs.
  InputSlice within_part(InputSlice x, int piece) const {
#pragma unroll
    for (int run = 1; Spec::parts > 1 && OwnPass::part_inputs % slice_inputs != 0 && run < slice_runs;
         ++run) {
      if (run * run_inputs >= OwnPass::part_inputs % slice_inputs &&
          block_.warp * slice_inputs + run * run_inputs >= OwnPass::inputs_of(piece))
        x[run] = {};
    }
    return x;
  }

  Biases biases_of(const OwnOutputs& own) const {
    Biases biases{};
#pragma unroll
    for (int i = 0; i < biases.size; ++i) {
      if (!Spec::biased || !own.wanted) continue;
      const u32 first = own.first;
      const int pick = weighs_biases ? i : first / Spec::matrix_outputs;
      const int matrix = Spec::routed ? block_.shared.picks[own.token][pick].expert : 0;
      biases[i] = Four<bf16>::at(weights_.bias,
                                 (matrix * OwnPass::halves + (weighs_biases ? 0 : i)) * Spec::matrix_outputs +
                                     (Spec::routed ? first % Spec::matrix_outputs : first));
    }
    return biases;
  }

  Array<float, 4> outputs_of(const SharedSums<Spec>& shared, const OwnOutputs& own,
                             const Biases& biases) const {
    Array<Array<float, 4>, OwnPass::halves> sums;
#pragma unroll
    for (int half = 0; half < sums.size; ++half) sums[half] = shared.total(own, half);
#pragma unroll
    for (int i = 0; Spec::biased && i < 4 * biases.size; ++i) {
      const float weight = weighs_biases ? block_.shared.picks[own.token][i / 4].weight : 1;
      sums[weighs_biases ? 0 : i / 4][i % 4] += weight * biases[i / 4][i % 4];
    }
    Array<float, 4> outputs;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if constexpr (Spec::gated) {
        outputs[e] = Spec::Gate::apply({}, sums[0][e], sums[1][e]);
      } else {
        outputs[e] = Spec::Change::apply({}, sums[0][e]);
      }
    }
    return outputs;
  }

  Block& block_;
  const Weights& weights_;
  const Source& source_;
  int lane_ = fresh_lane();
};

}  // namespace kjit::device::megakernel
