// Gated DeltaNet's part of `Recur`.
#pragma once

#include "../recurrent/strip.cuh"
#include "team.cuh"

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
class DeltaStrip {
  using Shape = DeltaShape<Spec>;
  KJIT_CONSTANT int key_fours = Spec::key_dim / 4;
  KJIT_CONSTANT int fours = sizeof(DeltaInputs<Spec>) / sizeof(Four<bf16>);

 public:
  KJIT_CONSTANT int count = Spec::value_heads * StateStrip<Spec>::per_head;
  KJIT_CONSTANT int per_line = 128 / (sizeof(float) * delta_step_columns);

  DeltaStrip(Block& block, const RecurrenceOperands& layer, int sequence, u32 strip)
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
      const auto& inputs = receive_for_warp<DeltaInputs<Spec>, fours>(
          block_, token, [&](int four) { return source_of(four); });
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

  Block& block_;
  const RecurrenceOperands& layer_;
  int first_token_;
  int end_;
  int head_;
  int column_;
};

}  // namespace kjit::device::megakernel
