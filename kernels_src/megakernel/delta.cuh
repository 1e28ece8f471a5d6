// The phases of a Gated DeltaNet mixer.
#pragma once

#include "../recurrent/strip.cuh"
#include "inputs.cuh"
#include "projection.cuh"

namespace kjit::device::megakernel {

/// The thread that gets a pair of channels convolves them, and keeps their latest inputs.
class Convolution {
  KJIT_CONSTANT int past = Config::conv_width - 1;
  KJIT_CONSTANT int channels = DeltaShape::channels;

 public:
  Convolution(const DeltaLayer& layer, int first)
      : recent_{static_cast<u32*>(layer.recent) + first / 2}, applies_{first < channels} {
    if (!applies_ || 2 * threadIdx.x >= DeltaShape::In::outputs_per_block) return;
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

/// A warp's copy of what one strip of a head's state needs.
inline const Shared::DeltaInputs& receive_delta_inputs(Block& block, int head, int column) {
  constexpr int key_fours = Config::key_dim / 4;
  constexpr int fours = sizeof(Shared::DeltaInputs) / sizeof(Four<bf16>);
  const int first_query = key_head_of<Config>(head) * Config::key_dim;
  const auto first_of = [&](int four) {
    const int rest = four - 2 * key_fours;
    return four < key_fours ? first_query + 4 * four
           : rest < 0       ? DeltaShape::first_key + first_query + 4 * (four - key_fours)
           : rest < 2       ? DeltaShape::first_value + head * Config::value_dim + column + 4 * rest
                            : ((rest == 2 ? DeltaShape::first_a : DeltaShape::first_b) + head) / 4 * 4;
  };
  const auto got = receive<Four<bf16>, ceil_div(fours, warp_size)>(block.p, block.phase - 1, [&](int i) {
    const int four = i * warp_size + lane_index();
    return four_at(block.p.channels.projected, first_of(four), four < fours);
  });
  Shared::DeltaInputs& inputs = block.shared.vectors.delta[block.warp];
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
inline void recur(Block& block, const DeltaLayer& layer) {
  using Strip = StateStrip<Config>;
  constexpr int strips = Config::value_heads * Strip::per_head;
  // A block has whole cache lines, which are written back faster.
  constexpr int per_line = 128 / (sizeof(float) * delta_step_columns);
  const Share share = Share::of(strips, Share::size_for(strips, Config::blocks, per_line), block_index());
#pragma unroll 1
  for (u32 index = share.first + block.warp; index < share.first + share.count; index += workers) {
    const int head = index / Strip::per_head;
    const int column = index % Strip::per_head * delta_step_columns;
    Strip strip{layer.state + i64{head} * Config::key_dim * Config::value_dim + column, Config::value_dim};
    strip.load();
    const float a_log = layer.a_log[head];
    const float dt_bias = layer.dt_bias[head];
    const Shared::DeltaInputs& inputs = receive_delta_inputs(block, head, column);
    block.mark(&Span::has_inputs);
    const Gates gates =
        Gates::of(inputs.a[head % 4], inputs.b[(DeltaShape::first_b + head) % 4], a_log, dt_bias);
    const Four<bf16> outputs = strip.step({inputs.query, inputs.key, inputs.values}, gates);
    if (lane_index() < 2)
      send(block.p.channels.mixed + index * delta_step_columns / 2 + 2 * lane_index(), block.phase, outputs);
    strip.store();
  }
}

/// The recurrence's outputs under each head's norm and gate. Up to a warp of threads have a head.
class GatedHeads {
  KJIT_CONSTANT int head_fours = Config::value_dim / 4;
  KJIT_CONSTANT int lanes = smaller(ceil_pow2(head_fours), warp_size);
  KJIT_CONSTANT int per_lane = ceil_div(head_fours, lanes);
  KJIT_CONSTANT int side_by_side = worker_threads / lanes;
  KJIT_CONSTANT int depth = smaller(ceil_div(Config::value_heads, side_by_side), ceil_div(4, per_lane));
  KJIT_CONSTANT int count = depth * per_lane;

 public:
  explicit GatedHeads(const float* weight) : weight_{weight} {}

  void gather(Block& block) const {
#pragma unroll 1
    for (int head = 0; head < Config::value_heads; head += depth * side_by_side) gather_from(block, head);
  }

 private:
  void gather_from(Block& block, int first_head) const {
    const auto head_of = [&](int i) {
      return first_head + i / per_lane * side_by_side + threadIdx.x % worker_threads / lanes;
    };
    const auto four_of = [&](int i) { return i % per_lane * lanes + threadIdx.x % lanes; };
    const auto wanted = [&](int i) { return head_of(i) < Config::value_heads && four_of(i) < head_fours; };
    const auto index_of = [&](int i) { return head_of(i) * head_fours + four_of(i); };

    Array<Four<float>, per_lane> weights;
#pragma unroll
    for (int i = 0; i < per_lane; ++i)
      weights[i] = Four<float>::at(weight_, 4 * min(four_of(i), head_fours - 1));
    // The outputs, and then their gates.
    const auto got = receive_each<Four<bf16>, 2 * count>(
        block.p, [&](int i) { return block.phase - 1 - i / count; },
        [&](int i) {
          const Packet* channel =
              i < count ? block.p.channels.mixed : block.p.channels.projected + DeltaShape::channels / 2;
          return four_at(channel, 4 * index_of(i % count), wanted(i % count));
        });
    Array<float, depth> squares{};
#pragma unroll
    for (int i = 0; i < count; ++i) squares[i / per_lane] += sum_of_squares(got[i]);
#pragma unroll
    for (float& sum : squares.values) sum = group_sum<lanes>(sum);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float scale = inverse_rms_of<Config::value_dim>(squares[i / per_lane], Config::epsilon);
      Array<float, 4> y;
#pragma unroll
      for (int e = 0; e < 4; ++e)
        y[e] = silu(got[count + i][e]) * weights[i % per_lane][e] * (got[i][e] * scale);
      if (wanted(i)) block.shared.vectors.inputs[index_of(i)] = Four<bf16>::round(y);
    }
  }

  const float* weight_;
};

inline void delta_mixer(Block& block, const Layer& layer) {
  block.run(Phase::mixer_in, [&] {
    project<DeltaShape::In>(block, NormedHidden{layer.mixer_norm}, nullptr, [&](int first) {
      return [&block, first, convolution = Convolution{layer.delta, first}](float2 outputs) {
        send_pair(block, block.p.channels.projected, first, convolution.apply(outputs));
      };
    });
  });
  block.run(Phase::recur, [&] { recur(block, layer.delta); });
  block.run(Phase::mixer_out, [&] {
    project_onto_hidden<DeltaShape::Out>(block, GatedHeads{layer.delta.output_norm}, nullptr);
  });
}

}  // namespace kjit::device::megakernel
