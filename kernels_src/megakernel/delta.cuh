// Gated DeltaNet: its own phase, and its parts of the projections on either side.
#pragma once

#include "../recurrent/strip.cuh"
#include "inputs.cuh"
#include "projection.cuh"

namespace kjit::device::megakernel {

template <class Spec>
struct DeltaShape {
  KJIT_CONSTANT int outputs = Spec::value_heads * Spec::value_dim;
  KJIT_CONSTANT int first_key = Spec::key_heads * Spec::key_dim;
  KJIT_CONSTANT int first_value = 2 * first_key;
  KJIT_CONSTANT int channels = first_value + outputs;
  KJIT_CONSTANT int first_a = channels + outputs;
  KJIT_CONSTANT int first_b = first_a + Spec::value_heads;
};

/// The thread that gets a pair of channels convolves them, and keeps their latest inputs.
template <class Spec>
class Convolution {
  KJIT_CONSTANT int past = Spec::conv_width - 1;
  KJIT_CONSTANT int channels = DeltaShape<Spec>::channels;

 public:
  Convolution(const ConvolutionOperands& layer, int first)
      : recent_{static_cast<u32*>(layer.recent) + first / 2}, applies_{first < channels} {
    if (!applies_ || 2 * threadIdx.x >= ShapeOf<Spec>::outputs_per_block) return;
#pragma unroll
    for (int i = 0; i <= past; ++i) taps_[i] = pair_at(layer.taps, i * channels + first);
#pragma unroll
    for (int i = 0; i < past; ++i) earlier_[i] = recent_[i * channels / 2];
  }

  float2 apply(float2 inputs) const {
    if (!applies_) return inputs;
    float2 sum{};
#pragma unroll
    for (int i = 0; i <= past; ++i) {
      const u32 pair = i < past ? earlier_[i] : pack_pair<bf16>(inputs.x, inputs.y);
      const float2 tap = unpack_pair(taps_[i]);
      const float2 input = unpack_pair(pair);
      sum = {__fmaf_rn(tap.x, input.x, sum.x), __fmaf_rn(tap.y, input.y, sum.y)};
      if (i > 0) recent_[(i - 1) * channels / 2] = pair;
    }
    return {silu(sum.x), silu(sum.y)};
  }

 private:
  u32* recent_;
  bool applies_;
  Array<u32, past + 1> taps_{};
  Array<u32, past> earlier_{};
};

template <class Spec>
struct ConvolvedOutputs : ConvolutionOperands {
  auto prepare(Block& block, int first) const {
    return [&block, first, convolution = Convolution<Spec>{*this, first}](float2 outputs) {
      send_pair(block, projected_channel, first, convolution.apply(outputs));
    };
  }
};

/// What one strip of a head's state needs.
template <class Spec>
struct alignas(16) DeltaInputs {
  bf16 query[Spec::key_dim];
  bf16 key[Spec::key_dim];
  bf16 values[8];
  bf16 a[4];
  bf16 b[4];
};

template <class Spec>
struct DeltaScratch {
  bf16 next_inputs[DeltaShape<Spec>::outputs];  // which the other warps may have begun to gather
  DeltaInputs<Spec> of_warps[workers];
};

/// Gives the warp's copy.
template <class Spec>
const DeltaInputs<Spec>& receive_delta_inputs(Block& block, int head, int column) {
  constexpr int key_fours = Spec::key_dim / 4;
  constexpr int fours = sizeof(DeltaInputs<Spec>) / sizeof(Four<bf16>);
  const int first_query = key_head_of<Spec>(head) * Spec::key_dim;
  const auto first_of = [&](int four) {
    const int rest = four - 2 * key_fours;
    return four < key_fours ? first_query + 4 * four
           : rest < 0       ? DeltaShape<Spec>::first_key + first_query + 4 * (four - key_fours)
           : rest < 2       ? DeltaShape<Spec>::first_value + head * Spec::value_dim + column + 4 * rest
                      : ((rest == 2 ? DeltaShape<Spec>::first_a : DeltaShape<Spec>::first_b) + head) / 4 * 4;
  };
  const auto got = receive<Four<bf16>, ceil_div(fours, warp_size)>(block.p, block.phase - 1, [&](int i) {
    const int four = i * warp_size + lane_index();
    return four_at(block, projected_channel, first_of(four), four < fours);
  });
  DeltaInputs<Spec>& inputs = block.scratch<DeltaScratch<Spec>>().of_warps[block.warp];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < got.size; ++i) {
    if (i * warp_size + lane_index() < fours)
      reinterpret_cast<Four<bf16>*>(&inputs)[i * warp_size + lane_index()] = got[i];
  }
  __syncwarp();
  return inputs;
}

/// The strips of all heads' states are spread over the grid, and a warp takes one at a time.
template <class Spec>
void recur(Block& block, const DeltaOperands& layer) {
  using Strip = StateStrip<Spec>;
  constexpr int strips = Spec::value_heads * Strip::per_head;
  // A block has whole cache lines, which are written back faster.
  constexpr int per_line = 128 / (sizeof(float) * delta_step_columns);
  const Share share = Share::of(strips, Share::size_for(strips, Config::blocks, per_line), block_index());
#pragma unroll 1
  for (u32 index = share.first + block.warp; index < share.first + share.count; index += workers) {
    const int head = index / Strip::per_head;
    const int column = index % Strip::per_head * delta_step_columns;
    Strip strip{layer.state + i64{head} * Spec::key_dim * Spec::value_dim + column, Spec::value_dim};
    strip.load();
    const float a_log = layer.a_log[head];
    const float dt_bias = layer.dt_bias[head];
    const DeltaInputs<Spec>& inputs = receive_delta_inputs<Spec>(block, head, column);
    block.mark(&Span::has_inputs);
    const Gates gates =
        Gates::of(inputs.a[head % 4], inputs.b[(DeltaShape<Spec>::first_b + head) % 4], a_log, dt_bias);
    const Four<bf16> outputs = strip.step({inputs.query, inputs.key, inputs.values}, gates);
    if (lane_index() < 2)
      send(four_at(block, mixed_channel, index * delta_step_columns + 4 * lane_index()), block.phase,
           outputs);
    strip.store();
  }
}

template <class Spec>
struct Recur : DeltaOperands {
  KJIT_CONSTANT Phase name = Phase::recur;

  void load(Block& /*block*/) const {}
  void work(Block& block) const { recur<Spec>(block, *this); }
};

/// The recurrence's outputs under each head's norm and gate. Up to a warp of threads have a head.
template <class Spec>
class GatedHeads : NormOperands {
  KJIT_CONSTANT int head_fours = Spec::value_dim / 4;
  KJIT_CONSTANT int lanes = smaller(ceil_pow2(head_fours), warp_size);
  KJIT_CONSTANT int per_lane = ceil_div(head_fours, lanes);
  KJIT_CONSTANT int side_by_side = worker_threads / lanes;
  KJIT_CONSTANT int depth = smaller(ceil_div(Spec::value_heads, side_by_side), ceil_div(4, per_lane));
  KJIT_CONSTANT int count = depth * per_lane;

 public:
  void gather(Block& block) const {
#pragma unroll 1
    for (int head = 0; head < Spec::value_heads; head += depth * side_by_side) gather_from(block, head);
  }

 private:
  void gather_from(Block& block, int first_head) const {
    const auto head_of = [&](int i) {
      return first_head + i / per_lane * side_by_side + threadIdx.x % worker_threads / lanes;
    };
    const auto four_of = [&](int i) { return i % per_lane * lanes + threadIdx.x % lanes; };
    const auto wanted = [&](int i) { return head_of(i) < Spec::value_heads && four_of(i) < head_fours; };
    const auto index_of = [&](int i) { return head_of(i) * head_fours + four_of(i); };

    Array<Four<float>, per_lane> weights;
#pragma unroll
    for (int i = 0; i < per_lane; ++i)
      weights[i] = Four<float>::at(norm, 4 * min(four_of(i), head_fours - 1));
    // The outputs, and then their gates.
    const auto got = receive_each<Four<bf16>, 2 * count>(
        block.p, [&](int i) { return block.phase - 1 - i / count; },
        [&](int i) {
          const int first = 4 * index_of(i % count) + (i < count ? 0 : DeltaShape<Spec>::channels);
          return four_at(block, i < count ? mixed_channel : projected_channel, first, wanted(i % count));
        });
    Array<float, depth> squares{};
#pragma unroll
    for (int i = 0; i < count; ++i) squares[i / per_lane] += sum_of_squares(got[i]);
#pragma unroll
    for (float& sum : squares.values) sum = group_sum<lanes>(sum);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float scale = inverse_rms_of<Spec::value_dim>(squares[i / per_lane], Spec::epsilon);
      Array<float, 4> y;
#pragma unroll
      for (int e = 0; e < 4; ++e)
        y[e] = silu(got[count + i][e]) * weights[i % per_lane][e] * (got[i][e] * scale);
      if (wanted(i)) block.inputs()[index_of(i)] = Four<bf16>::round(y);
    }
  }
};

}  // namespace kjit::device::megakernel
