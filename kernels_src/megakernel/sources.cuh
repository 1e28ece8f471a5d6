// Where a projection's inputs come from. A source has a `gather`, by which a team puts its token's inputs in
// shared memory.
#pragma once

#include "../common/norm.cuh"
#include "../common/snippet.cuh"
#include "team.cuh"

namespace kjit::device::megakernel {

/// The previous phase's outputs.
template <class Spec>
struct Received {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    for_each_part<Spec::inputs, hopper ? 12 : 8>(
        team, [&](auto part) { part.store(inputs, part.receive_from(Spec::from, 1, Spec::first_input)); });
  }
};

/// The same, of a projection whose gate and up rows are apart, and so could not apply its gate.
template <class Spec>
struct ReceivedUngated {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    for_each_part<Spec::inputs, hopper ? 6 : 4>(team, [&](auto part) {
      const auto gates = part.receive_from(Spec::from);
      auto fours = part.receive_from(Spec::from, 1, Spec::inputs);
#pragma unroll
      for (int i = 0; i < fours.size; ++i)
        fours[i] = four_of([&](int e) { return Spec::EarlierGate::apply({}, gates[i][e], fours[i][e]); });
      part.store(inputs, fours);
    });
  }
};

/// The RMS norm of a vector that the team holds.
template <int Width, bool OnePlus, class Team, class Fours>
Fours normed(const Team& team, Fours fours, const Fours& weights, float epsilon, int turn) {
  Array<float, Fours::size> squares;
#pragma unroll
  for (int i = 0; i < fours.size; ++i) squares[i] = sum_of_squares(fours[i]);
  const float scale = inverse_rms_of<Width>(team.sum(halving_sum(squares), turn), epsilon);
#pragma unroll
  for (int i = 0; i < fours.size; ++i)
    fours[i] = four_of([&](int e) { return weighted<OnePlus>(fours[i][e], scale, weights[i][e]); });
  return fours;
}

/// The hidden state, under an RMS norm if it is `normed`. With a `tap`, it is also stored as it is.
template <class Spec>
struct NormedHidden : NormOperands {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    gather_from(team, inputs, [](auto part) { return part.receive_from(Spec::from, Spec::age); });
  }

  template <class Team, class Hidden, class Row>
  void gather_from(const Team& team, Row inputs, const Hidden& hidden) const {
    const VectorPart<Team, Spec::inputs> part{team};
    const auto weights = Spec::normed ? part.read(norm) : decltype(part.read(norm)){};
    const auto state = hidden(part);
    if (Spec::carried_to != no_channel && team.leads) part.send_to(Spec::carried_to, state);
    if constexpr (Spec::tap >= 0) {
      const Params& p = team.block.p;
      if (team.leads)
        part.store(InputRow<>{static_cast<bf16*>(p.hidden_states) + Spec::tap * p.tap_pitch +
                              team.token * Spec::inputs},
                   state);
    }
    part.store(inputs, Spec::normed
                           ? normed<Spec::inputs, Spec::one_plus>(team, state, weights, Spec::epsilon, 0)
                           : state);
  }
};

/// What a block gave.
template <class Spec>
struct OneTerm {
  template <class Part>
  auto receive_term(Part part) const {
    return part.receive_from(hidden_channel);
  }
};

/// The same, if that is the sum of an MLP and the experts beside it, each under a norm.
template <class Spec>
struct TwoBranches : BranchOperands {
  template <class Part>
  auto receive_term(Part part) const {
    const auto branch = [&](int which, int channel, int age) {
      const auto weights = part.read(branch_norms[which]);
      return normed<Spec::inputs, Spec::post_one_plus>(part.team, part.receive_from(channel, age), weights,
                                                       Spec::post_epsilon, 1 - which);
    };
    auto sums = branch(0, shared_channel, 2);
    const auto more = branch(1, hidden_channel, 1);
#pragma unroll
    for (int i = 0; i < sums.size; ++i) sums[i] = four_of([&](int e) { return sums[i][e] + more[i][e]; });
    return sums;
  }
};

/// The hidden state, once a block's outputs have had a norm of their own and been added to it. Only a
/// team that has all of them can do that, so the leading one carries the hidden state from one such phase to
/// the next.
template <class Spec, class Term>
struct NormedSum : NormedHidden<Spec>, PostNormOperands, Term {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    this->gather_from(team, inputs, [&](auto part) {
      const auto weights = part.read(post_norm);
      const float scale = Spec::rescales ? *rescale : 1;
      auto state = part.receive_from(Spec::carried_from, Spec::carried_age);
      const auto terms = normed<Spec::inputs, Spec::post_one_plus>(team, this->receive_term(part), weights,
                                                                   Spec::post_epsilon, 1);
#pragma unroll
      for (int i = 0; i < state.size; ++i)
        state[i] = four_of([&](int e) { return (state[i][e] + terms[i][e]) * scale; });
      return state;
    });
  }
};

/// A thread's part of the token's row of a table, times a scale in bf16.
template <int Width, class Part>
auto look_up(Part part, const void* table, float scale) {
  auto fours = part.read(static_cast<const bf16*>(table) +
                         i64{part.team.block.shared.token_ids[part.team.token]} * Width);
#pragma unroll
  for (int i = 0; i < fours.size; ++i)
    fours[i] = four_of([&](int e) { return fours[i][e] * to_float(from_float<bf16>(scale)); });
  return fours;
}

/// The token's embedding.
template <class Spec>
struct Embedded : TableOperands {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    const VectorPart<Team, Spec::inputs> part{team};
    part.store(inputs, look_up<Spec::inputs>(part, table, Spec::table_scale));
    // It needs nothing of the phase before, but must not send while its channel is still read.
    VectorPart<Team, 4>{team}.receive_from(hidden_channel);
  }
};

/// A TokenGate's outputs, from its x and its projection.
template <class Spec>
struct GatedByToken : NormOperands, TableOperands {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    const VectorPart<Team, Spec::inputs> part{team};
    const auto weights = part.read(norm);
    const auto own = look_up<Spec::inputs>(part, table, Spec::table_scale);
    const auto projected = normed<Spec::inputs, Spec::one_plus>(team, part.receive_from(mixed_channel),
                                                                weights, Spec::epsilon, 0);
    auto fours = part.receive_from(inner_channel);
#pragma unroll
    for (int i = 0; i < fours.size; ++i)
      fours[i] = four_of([&](int e) {
        return Spec::EarlierGate::apply({}, fours[i][e], (projected[i][e] + own[i][e]) * 0.70710678F);
      });
    part.store(inputs, fours);
  }
};

}  // namespace kjit::device::megakernel
