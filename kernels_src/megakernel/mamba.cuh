// Mamba-2's part of `Recur`.
#pragma once

#include "../recurrent/mamba2_strip.cuh"
#include "team.cuh"

namespace kjit::device::megakernel {

/// Some rows of one head's state for one sequence, which a warp takes through that sequence's tokens.
template <class Spec>
class MambaRows {
  using Strip = MambaStrip<Spec>;

  struct alignas(16) Inputs {
    bf16 b[Spec::state_dim];
    bf16 c[Spec::state_dim];
    bf16 x[mamba_step_rows];
    bf16 dt[4];
  };

  KJIT_CONSTANT int group_fours = Spec::state_dim / 4;
  KJIT_CONSTANT int fours = 2 * group_fours + 3;
  KJIT_CONSTANT int first_b = Spec::first_channel + Spec::heads * Spec::head_dim;
  KJIT_CONSTANT int first_dt = Spec::first_channel + Spec::channels;

 public:
  KJIT_CONSTANT int count = Spec::heads * Strip::per_head;
  KJIT_CONSTANT int per_line = 1;

  MambaRows(Block& block, const RecurrenceOperands& layer, int sequence, u32 strip)
      : block_{block},
        layer_{layer},
        first_token_{block.first_token_of(sequence)},
        end_{block.first_token_of(sequence + 1)},
        head_{static_cast<int>(strip / Strip::per_head)},
        row_{static_cast<int>(strip * mamba_step_rows)} {}

  void prefetch() const {
#pragma unroll 1
    for (int first = 32 * fresh_lane(); first < mamba_step_rows * Spec::state_dim; first += 32 * warp_size)
      prefetch_into_l2(state_in(block_.slot_of(first_token_)) + first);
  }

  void run() const {
    Strip strip;
    strip.load(state_in(block_.slot_of(first_token_)), Spec::state_dim);
    const MambaHead head{layer_.a_log, layer_.dt_bias, layer_.skip, head_};
#pragma unroll 1
    for (int token = first_token_; token < end_; ++token) {
      const Inputs& inputs =
          receive_for_warp<Inputs, fours>(block_, token, [&](int four) { return source_of(four); });
      block_.mark(&Span::has_inputs);
      const Four<bf16> outputs = strip.step({inputs.x, inputs.b, inputs.c, inputs.dt[head_ % 4]}, head);
      if (lane_index() < 2)
        send(four_at(block_, mixed_channel, token, row_ + 4 * lane_index()), block_.phase, outputs);
      if (const int slot = block_.p.tokens[token].kept_slot; slot != unwanted)
        strip.store(state_in(slot), Spec::state_dim);
    }
  }

 private:
  float* state_in(int slot) const { return block_.in_slot(layer_.state + row_ * Spec::state_dim, slot); }

  /// Where one of the fours of Inputs is among the projection's outputs.
  int source_of(int four) const {
    const int group = four / group_fours * Spec::groups + head_ / (Spec::heads / Spec::groups);
    if (four < 2 * group_fours) return first_b + group * Spec::state_dim + 4 * (four % group_fours);
    return four < fours - 1 ? Spec::first_channel + row_ + 4 * (four - 2 * group_fours)
                            : first_dt + head_ / 4 * 4;
  }

  Block& block_;
  const RecurrenceOperands& layer_;
  int first_token_;
  int end_;
  int head_;
  int row_;  // among all heads'
};

}  // namespace kjit::device::megakernel
