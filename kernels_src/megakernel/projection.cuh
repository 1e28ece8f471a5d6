// A block's share of a matrix times a vector.
#pragma once

#include "../common/activation.cuh"
#include "exchange.cuh"
#include "product.cuh"

namespace kjit::device::megakernel {

/// A thread of the loading warp for each of a stage's rows.
template <class Shape>
void load_matrix(Block& block, const void* matrix) {
  const Eviction read_once{true};
  const Share share = Shape::share();
  const int lane = fresh_lane();
  const int rows = share.count * Shape::rows_per_output;
#pragma unroll 1
  for (u32 index = 0; index < Shape::stages_for(rows); ++index) {
    const int strip = index % Shape::strips;
    const int first_row = index / Shape::strips * stage_rows;
    const int its_rows = min(rows - first_row, stage_rows);
    const int bytes = 2 * Shape::width_of(strip);
    const i64 first =
        i64{Shape::row_of(share.first, first_row + lane)} * Shape::inputs + strip * Shape::strip_columns;
    const Stage stage = block.ring.claim();
    stage.full.arrive_expecting(lane < its_rows ? bytes : 0);
    if (lane < its_rows)
      stage.load_bytes(lane * 2 * stage_columns, static_cast<const u8*>(matrix) + 2 * first, bytes,
                       read_once);
    __syncwarp();
  }
}

/// `Inputs` has a `gather`, as in inputs.cuh.
template <class Spec, class Inputs>
class Projection {
  using Shape = ShapeOf<Spec>;
  static_assert(Spec::inputs * sizeof(bf16) <= Config::scratch_bytes);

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
        if (Spec::biased) biases[half] = pair_at(bias_, Shape::row_of(first, half));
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
    const auto activated = [](float value) { return Spec::gelu ? gelu_tanh(value) : silu(value); };
    return {activated(gate.x) * up.x, activated(gate.y) * up.y};
  }

  Block& block_;
  const Inputs& inputs_;
  const void* bias_;
  int lane_ = fresh_lane();
};

/// Sends the outputs as they are.
template <class Spec>
struct SentOutputs {
  auto prepare(Block& block, int first) const {
    return [&block, first](float2 outputs) { send_pair(block, Spec::to, first, outputs); };
  }
};

/// Adds the outputs to the hidden state, and sends that. The same thread gets the same pair in every such
/// phase.
template <class Spec>
struct AddedOutputs {
  static_assert(ShapeOf<Spec>::outputs_per_block <= pass_rows);

  auto prepare(Block& block, int first) const {
    return [&block, first](float2 outputs) {
      block.residual =
          unpack_pair(pack_pair<bf16>(block.residual.x + outputs.x, block.residual.y + outputs.y));
      send_pair(block, hidden_channel, first, block.residual);
    };
  }
};

template <class Spec, class Inputs, class Outputs>
struct Project : Matrix, Inputs, Outputs {
  KJIT_CONSTANT Phase name{Spec::name};

  void load(Block& block) const { load_matrix<ShapeOf<Spec>>(block, weight); }

  void work(Block& block) const {
    Projection<Spec, Inputs>{block, *this, bias}.run(
        [&](int first) { return Outputs::prepare(block, first); });
  }
};

}  // namespace kjit::device::megakernel
