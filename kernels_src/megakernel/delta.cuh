// Gated DeltaNet: its own phase, and its parts of the projections on either side.
#pragma once

#include "../recurrent/strip.cuh"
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

/// A thread convolves its four channels of its token. The inputs before that are its neighbours', or the
/// slot's.
template <class Spec>
class Convolution {
  KJIT_CONSTANT int past = Spec::conv_width - 1;
  KJIT_CONSTANT int channels = DeltaShape<Spec>::channels;

 public:
  Convolution(const Block& block, const ConvolutionOperands& layer, const OwnOutputs& own)
      : first_{Spec::first_output + own.first}, applies_{own.wanted && first_ < channels} {
    if (!applies_) return;
    const Token& token = block.p.tokens[own.token];
    bf16* recent = static_cast<bf16*>(layer.recent) + first_;
    if (token.kept_slot != unwanted) kept_ = block.in_slot(recent, token.kept_slot);
    earlier_ = block.earlier_than(own.token);
#pragma unroll
    for (int i = 0; i <= past; ++i) taps_[i] = Four<bf16>::at(layer.taps, i * channels + first_);
#pragma unroll
    for (int i = 0; i < past; ++i) {
      if (earlier_ + i < past)
        window_[i] =
            Four<bf16>::at(block.in_slot(recent, block.slot_of(own.token)), (earlier_ + i) * channels);
    }
  }

  /// By the whole warp.
  Four<bf16> apply(Four<bf16> inputs) {
    window_[past] = inputs;
#pragma unroll
    for (int behind = 1; behind <= smaller(past, Config::width - 1); ++behind) {
      const u64 theirs = __shfl_up_sync(all_lanes, __builtin_bit_cast(u64, inputs), behind);
      if (behind <= earlier_) window_[past - behind] = __builtin_bit_cast(Four<bf16>, theirs);
    }
    if (!applies_) return inputs;
#pragma unroll
    for (int i = 0; i < past; ++i) window_[i + 1].store_if(kept_ != nullptr, kept_ + i * channels);
    return four_of([&](int e) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i <= past; ++i) sum = __fmaf_rn(taps_[i][e], window_[i][e], sum);
      return silu(sum);
    });
  }

 private:
  int first_;
  bool applies_;
  int earlier_ = 0;
  bf16* kept_ = nullptr;
  Array<Four<bf16>, past + 1> taps_{};
  Array<Four<bf16>, past + 1> window_{};
};

template <class Spec>
struct ConvolvedOutputs : ConvolutionOperands {
  auto prepare(Block& block, const OwnOutputs& own) const {
    return [&block, own,
            convolution = Convolution<Spec>{block, *this, own}](const Array<float, 4>& outputs) mutable {
      const Four<bf16> four = convolution.apply(Four<bf16>::round(outputs));
      if (own.wanted)
        send(four_at(block, projected_channel, own.token, Spec::first_output + own.first), block.phase, four);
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

/// Eight columns of one head's state for one sequence, which a warp takes through that sequence's tokens.
template <class Spec>
class StripRecurrence {
  using Shape = DeltaShape<Spec>;
  KJIT_CONSTANT int key_fours = Spec::key_dim / 4;
  KJIT_CONSTANT int fours = sizeof(DeltaInputs<Spec>) / sizeof(Four<bf16>);

 public:
  StripRecurrence(Block& block, const DeltaOperands& layer, int sequence, u32 strip)
      : block_{block},
        layer_{layer},
        first_token_{block.first_token_of(sequence)},
        end_{block.first_token_of(sequence + 1)},
        head_{static_cast<int>(strip / StateStrip<Spec>::per_head)},
        column_{static_cast<int>(strip % StateStrip<Spec>::per_head * delta_step_columns)} {}

  void prefetch() const {
#pragma unroll 1
    for (int row = fresh_lane(); row < Spec::key_dim; row += warp_size)
      prefetch_into_l2(stored() + row * Spec::value_dim);
  }

  void run() const {
    StateStrip<Spec> strip{stored(), Spec::value_dim};
    strip.load();
    const float a_log = layer_.a_log[head_];
    const float dt_bias = layer_.dt_bias[head_];
#pragma unroll 1
    for (int token = first_token_; token < end_; ++token) {
      const DeltaInputs<Spec>& inputs = receive_inputs(token);
      block_.mark(&Span::has_inputs);
      const Gates gates =
          Gates::of(inputs.a[head_ % 4], inputs.b[(Shape::first_b + head_) % 4], a_log, dt_bias);
      const Four<bf16> outputs = strip.step({inputs.query, inputs.key, inputs.values}, gates);
      if (lane_index() < 2)
        send(four_at(block_, mixed_channel, token, head_ * Spec::value_dim + column_ + 4 * lane_index()),
             block_.phase, outputs);
      if (const int slot = block_.p.tokens[token].kept_slot; slot != unwanted) {
        strip.move_to(state_in(slot));
        strip.store();
      }
    }
  }

 private:
  float* state_in(int slot) const {
    return block_.in_slot(layer_.state + i64{head_} * Spec::key_dim * Spec::value_dim + column_, slot);
  }

  float* stored() const { return state_in(block_.slot_of(first_token_)); }

  /// Where one of the fours of DeltaInputs is among the projection's outputs.
  int source_of(int four) const {
    const int first_query = key_head_of<Spec>(head_) * Spec::key_dim;
    const int value_four = four - 2 * key_fours;
    if (four < key_fours) return first_query + 4 * four;
    if (value_four < 0) return Shape::first_key + first_query + 4 * (four - key_fours);
    if (value_four < 2) return Shape::first_value + head_ * Spec::value_dim + column_ + 4 * value_four;
    return ((value_four == 2 ? Shape::first_a : Shape::first_b) + head_) / 4 * 4;
  }

  /// Gives the warp's copy.
  const DeltaInputs<Spec>& receive_inputs(int token) const {
    const auto own = [lane = fresh_lane()](int i) { return i * warp_size + lane; };
    const auto got = receive<Four<bf16>, ceil_div(fours, warp_size)>(block_.p, block_.phase - 1, [&](int i) {
      return four_at(block_, projected_channel, token, source_of(own(i)), own(i) < fours);
    });
    DeltaInputs<Spec>& inputs = block_.scratch<DeltaInputs<Spec>[workers]>()[block_.warp];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < got.size; ++i) {
      if (own(i) < fours) reinterpret_cast<Four<bf16>*>(&inputs)[own(i)] = got[i];
    }
    __syncwarp();
    return inputs;
  }

  Block& block_;
  const DeltaOperands& layer_;
  int first_token_;
  int end_;
  int head_;
  int column_;
};

/// The strips of all sequences' states are spread over the grid, and a warp takes one at a time.
template <class Spec>
struct Recur : DeltaOperands {
  KJIT_CONSTANT Phase name = Phase::recur;

  /// A warp that has several strips would wait for memory at each.
  void load(Block& block) const {
    if (!lone_token)
      for_each_strip<loaders>(block, [](const StripRecurrence<Spec>& strip) { strip.prefetch(); });
  }

  void work(Block& block) const {
    for_each_strip<workers>(block, [](const StripRecurrence<Spec>& strip) { strip.run(); });
    sync_workers();
  }

 private:
  template <int Warps, class Visit>
  void for_each_strip(Block& block, const Visit& visit) const {
    constexpr int strips = Spec::value_heads * StateStrip<Spec>::per_head;
    // A block has whole cache lines, which are written back faster.
    constexpr int per_line = 128 / (sizeof(float) * delta_step_columns);
    const Share share = own_share(block.sequences() * strips, per_line);
#pragma unroll 1
    for (u32 item = share.first + block.warp % Warps; item < share.first + share.count; item += Warps) {
      const int sequence = lone_token ? 0 : item / strips;
      visit(StripRecurrence<Spec>{block, *this, sequence, item - sequence * strips});
    }
  }
};

/// A source: the recurrence's outputs under each head's norm and gate. Up to a warp of threads have a head.
template <class Spec>
class GatedHeads : NormOperands {
  KJIT_CONSTANT int head_fours = Spec::value_dim / 4;
  KJIT_CONSTANT int lanes = smaller(ceil_pow2(head_fours), warp_size);
  KJIT_CONSTANT int per_lane = ceil_div(head_fours, lanes);

 public:
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    constexpr int side_by_side = Team::threads / lanes;
    constexpr int depth = smaller(ceil_div(Spec::value_heads, side_by_side), ceil_div(4, per_lane));
#pragma unroll 1
    for (int head = 0; head < Spec::value_heads; head += depth * side_by_side)
      gather_heads<depth>(team, inputs, [&](int i) { return head + i * side_by_side + team.thread / lanes; });
  }

 private:
  /// A thread has its part of `head_of(0)` to `head_of(Depth - 1)`.
  template <int Depth, class Team, class HeadOf, class Row>
  void gather_heads(const Team& team, Row inputs, const HeadOf& head_of) const {
    constexpr int count = Depth * per_lane;
    const auto four_in_head = [&](int i) { return i % per_lane * lanes + team.thread % lanes; };
    const auto wanted = [&](int i) {
      return head_of(i / per_lane) < Spec::value_heads && four_in_head(i) < head_fours;
    };
    const auto first_of = [&](int i) {
      return head_of(i / per_lane) * Spec::value_dim + 4 * four_in_head(i);
    };

    Array<Four<float>, per_lane> weights;
#pragma unroll
    for (int i = 0; i < per_lane; ++i)
      weights[i] = Four<float>::at(norm, 4 * min(four_in_head(i), head_fours - 1));
    // The outputs, and then their gates.
    const Block& block = team.block;
    const auto got = receive_each<Four<bf16>, 2 * count>(
        block.p, [&](int i) { return block.phase - 1 - i / count; },
        [&](int i) {
          const int first = first_of(i % count) + (i < count ? 0 : DeltaShape<Spec>::channels);
          return four_at(block, i < count ? mixed_channel : projected_channel, team.token, first,
                         wanted(i % count));
        });
    Array<float, Depth> squares{};
#pragma unroll
    for (int i = 0; i < count; ++i) squares[i / per_lane] += sum_of_squares(got[i]);
#pragma unroll
    for (float& sum : squares.values) sum = group_sum<lanes>(sum);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float scale = inverse_rms_of<Spec::value_dim>(squares[i / per_lane], Spec::epsilon);
      const auto gated = [&](int e) {
        return silu(got[count + i][e]) * weights[i % per_lane][e] * (got[i][e] * scale);
      };
      if (wanted(i)) inputs.store(first_of(i), four_of(gated));
    }
  }
};

}  // namespace kjit::device::megakernel
