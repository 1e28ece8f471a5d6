// A recurrence: its own phase, and its parts of the projections on either side.
#pragma once

#include "delta.cuh"
#include "mamba.cuh"
#include "projection.cuh"

namespace kjit::device::megakernel {

/// A thread convolves its four channels of its token. The inputs before that are its neighbours', or the
/// slot's.
template <class Spec>
class Convolution {
  KJIT_CONSTANT int past = Spec::conv_width - 1;
  KJIT_CONSTANT int channels = Spec::channels;

 public:
  Convolution(const Block& block, const ConvolutionOperands& layer, const OwnOutputs& own)
      : first_{Spec::first_output + own.first - Spec::first_channel},
        applies_{own.wanted && first_ >= 0 && first_ < channels} {
    if (!applies_) return;
    const Token& token = block.p.tokens[own.token];
    bf16* recent = static_cast<bf16*>(layer.recent) + first_;
    if (token.kept_slot != unwanted) kept_ = block.in_slot(recent, token.kept_slot);
    earlier_ = block.earlier_than(own.token);
    if constexpr (Spec::conv_biased) bias_ = Four<bf16>::at(layer.conv_bias, first_);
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
      float sum = bias_[e];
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
  Four<bf16> bias_{};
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

/// The strips of all sequences' states are spread over the grid, and a warp takes one at a time.
template <class Strip>
struct Recur : RecurrenceOperands {
  KJIT_CONSTANT Phase name = Phase::recur;

  /// A warp that has several strips would wait for memory at each.
  void load(Block& block) const {
    if (!lone_token) for_each_strip<loaders>(block, [](const Strip& strip) { strip.prefetch(); });
  }

  void work(Block& block) const {
    for_each_strip<workers>(block, [](const Strip& strip) { strip.run(); });
    sync_workers();
  }

 private:
  template <int Warps, class Visit>
  void for_each_strip(Block& block, const Visit& visit) const {
    constexpr int strips = Strip::count;
    // A block has whole cache lines, which are written back faster.
    const Share share = own_share(block.sequences() * strips, Strip::per_line);
#pragma unroll 1
    for (u32 item = share.first + block.warp % Warps; item < share.first + share.count; item += Warps) {
      const int sequence = lone_token ? 0 : item / strips;
      visit(Strip{block, *this, sequence, item - sequence * strips});
    }
  }
};

/// A source: the recurrence's outputs under each head's norm and gate. Up to a warp of threads have a head,
/// which for Mamba is a group.
template <class Spec>
class GatedHeads : NormOperands {
  KJIT_CONSTANT int head_fours = Spec::norm_dim / 4;
  KJIT_CONSTANT int lanes = smaller(ceil_pow2(head_fours), warp_size);
  KJIT_CONSTANT int per_lane = ceil_div(head_fours, lanes);

 public:
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    constexpr int side_by_side = Team::threads / lanes;
    constexpr int depth = smaller(ceil_div(Spec::norm_heads, side_by_side), ceil_div(4, per_lane));
#pragma unroll 1
    for (int head = 0; head < Spec::norm_heads; head += depth * side_by_side)
      gather_heads<depth>(team, inputs, [&](int i) { return head + i * side_by_side + team.thread / lanes; });
  }

 private:
  /// A thread has its part of `head_of(0)` to `head_of(Depth - 1)`.
  template <int Depth, class Team, class HeadOf, class Row>
  void gather_heads(const Team& team, Row inputs, const HeadOf& head_of) const {
    constexpr int count = Depth * per_lane;
    const auto four_in_head = [&](int i) { return i % per_lane * lanes + team.thread % lanes; };
    const auto wanted = [&](int i) {
      return head_of(i / per_lane) < Spec::norm_heads && four_in_head(i) < head_fours;
    };
    const auto first_of = [&](int i) { return head_of(i / per_lane) * Spec::norm_dim + 4 * four_in_head(i); };

    Array<Four<float>, Spec::gate_first ? count : per_lane> weights;
#pragma unroll
    for (int i = 0; i < weights.size; ++i)
      weights[i] = Four<float>::at(
          norm, Spec::gate_first ? (wanted(i) ? first_of(i) : 0) : 4 * min(four_in_head(i), head_fours - 1));
    // The outputs, and then their gates.
    const Block& block = team.block;
    const auto got = receive_each<Four<bf16>, 2 * count>(
        block.p, [&](int i) { return block.phase - 1 - i / count; },
        [&](int i) {
          const int first = first_of(i % count) + (i < count ? 0 : Spec::first_gate);
          return four_at(block, i < count ? mixed_channel : projected_channel, team.token, first,
                         wanted(i % count));
        });
    Array<float, Depth> squares{};
#pragma unroll
    for (int i = 0; i < count; ++i)
      squares[i / per_lane] += sum_of_squares(
          Spec::gate_first ? four_of([&](int e) { return silu(got[count + i][e]) * got[i][e]; }) : got[i]);
#pragma unroll
    for (float& sum : squares.values) sum = group_sum<lanes>(sum);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float scale = inverse_rms_of<Spec::norm_dim>(squares[i / per_lane], Spec::epsilon);
      const auto gated = [&](int e) {
        return silu(got[count + i][e]) * weights[i % weights.size][e] * (got[i][e] * scale);
      };
      if (wanted(i)) inputs.store(first_of(i), four_of(gated));
    }
  }
};

}  // namespace kjit::device::megakernel
