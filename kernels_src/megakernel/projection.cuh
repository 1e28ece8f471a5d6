// A block's share of a matrix times a vector.
#pragma once

#include "../common/activation.cuh"
#include "exchange.cuh"
#include "product.cuh"

namespace kjit::device::megakernel {

/// `Inputs` has a `gather`, as in inputs.cuh.
template <class Shape, class Inputs>
class Projection {
  KJIT_CONSTANT int pair_rows = 2 * Shape::rows_per_output;
  KJIT_CONSTANT int block_rows = Shape::outputs_per_block * Shape::rows_per_output;
  KJIT_CONSTANT int pass_outputs = pass_rows / Shape::rows_per_output;
  KJIT_CONSTANT int passes = ceil_div(Shape::outputs_per_block, pass_outputs);

  /// So many stages go through registers together. The first do so before the inputs have come.
  KJIT_CONSTANT int batch = smaller(4, Shape::stages_for(block_rows));

  struct alignas(4 * pair_rows) Sums : Array<float, pair_rows> {};

 public:
  Projection(Block& block, const Inputs& inputs, const void* bias)
      : block_{block}, inputs_{inputs}, bias_{bias} {}

  /// A thread gets the two outputs from some `first` on. It calls `prepare(first)` early, to start any loads,
  /// and then gives the outputs to what that returned.
  template <class Prepare>
  void run(const Prepare& prepare) {
    const Share share = Shape::share();
#pragma unroll 1
    for (int pass = 0; pass < passes && pass * pass_outputs < share.count; ++pass) {
      const int outputs = min(share.count - pass * pass_outputs, pass_outputs);
      const int first =
          share.first + pass * pass_outputs + min(2 * static_cast<int>(threadIdx.x), outputs - 2);
      const auto finish = prepare(first);
      Array<u32, Shape::rows_per_output> biases{};
#pragma unroll
      for (int half = 0; half < biases.size; ++half) {
        if (Config::has_biases && bias_ != nullptr) biases[half] = pair_at(bias_, Shape::row_of(first, half));
      }
      multiply(Shape::stages_for(outputs * Shape::rows_per_output), pass == 0);
      sync_workers();
      if (2 * threadIdx.x < outputs) finish(own_outputs(biases));
      if (passes > 1) sync_workers();
    }
  }

 private:
  /// Leaves each worker's sums in shared memory.
  void multiply(int stages, bool first_pass) {
    Array<StageProduct<Shape>, batch> products;
    float sum = 0;
#pragma unroll 1
    for (u32 first = 0; first < stages; first += batch) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i < stages) products[i].take(block_, lane_, (first + i) % Shape::strips);
      }
      if (first_pass && first == 0) gather();
      Array<float, batch> sums;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int strip = (first + i) % Shape::strips;
        sums[i] = sum = (strip == 0 ? 0 : sum) + products[i].times_inputs(block_, lane_, strip);
      }
#pragma unroll
      for (float& part : sums.values) part = group_sum<4>(part);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const u32 stage = first + i;
        if (stage < stages && stage % Shape::strips == Shape::strips - 1 && quad_lane() == 0)
          block_.shared.sums[block_.warp][stage / Shape::strips * stage_rows + quad()] = sums[i];
      }
    }
  }

  void gather() {
    block_.mark(&Span::has_weights);
    inputs_.gather(block_);
    sync_workers();
    block_.mark(&Span::has_inputs);
  }

  float2 own_outputs(const Array<u32, Shape::rows_per_output>& biases) const {
    Array<Array<float, workers>, pair_rows> terms;
#pragma unroll
    for (int warp = 0; warp < workers; ++warp) {
      const Sums sums = reinterpret_cast<const Sums*>(block_.shared.sums[warp])[threadIdx.x];
#pragma unroll
      for (int row = 0; row < pair_rows; ++row) terms[row][warp] = sums[row];
    }
    const auto pair_of = [&](int half) {
      const float2 bias = unpack_pair(biases[half]);
      return float2{halving_sum(terms[half]) + bias.x,
                    halving_sum(terms[half + Shape::rows_per_output]) + bias.y};
    };
    if constexpr (Shape::rows_per_output == 1) return pair_of(0);
    const float2 gate = pair_of(0);
    const float2 up = pair_of(Shape::rows_per_output - 1);
    return {silu(gate.x) * up.x, silu(gate.y) * up.y};
  }

  Block& block_;
  const Inputs& inputs_;
  const void* bias_;
  int lane_ = fresh_lane();
};

template <class Shape, class Inputs, class Prepare>
void project(Block& block, const Inputs& inputs, const void* bias, const Prepare& prepare) {
  Projection<Shape, Inputs>{block, inputs, bias}.run(prepare);
}

/// Sends the outputs as they are.
template <class Shape, class Inputs>
void project_into(Block& block, const Inputs& inputs, const void* bias, Packet* channel) {
  project<Shape>(block, inputs, bias, [&](int first) {
    return [&block, channel, first](float2 outputs) { send_pair(block, channel, first, outputs); };
  });
}

/// Adds the outputs to the hidden state, and sends that. The same thread gets the same pair in every such
/// phase.
template <class Shape, class Inputs>
void project_onto_hidden(Block& block, const Inputs& inputs, const void* bias) {
  static_assert(Shape::outputs_per_block <= pass_rows);
  project<Shape>(block, inputs, bias, [&](int first) {
    return [&block, first](float2 outputs) {
      block.residual =
          unpack_pair(pack_pair<bf16>(block.residual.x + outputs.x, block.residual.y + outputs.y));
      send_pair(block, block.p.channels.hidden, first, block.residual);
    };
  });
}

}  // namespace kjit::device::megakernel
