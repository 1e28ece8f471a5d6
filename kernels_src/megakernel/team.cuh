// The workers that prepare one token's inputs together.
#pragma once

#include "../common/reduce.cuh"
#include "../quant/unpack.cuh"
#include "exchange.cuh"

namespace kjit::device::megakernel {

/// Teams of more than a warp all make the same calls.
template <int Threads>
struct Team {
  KJIT_CONSTANT int threads = Threads;

  static void sync() { Threads == warp_size ? __syncwarp() : sync_workers(); }

  /// Its bits do not depend on the team's size. Two sums in a row take different `turn`s.
  float sum(float own, int turn) const { return group_sum<Threads>(own, block.shared.terms[turn], sync); }

  u32 largest(u32 own) const {
    own = __reduce_max_sync(all_lanes, own);
    if constexpr (Threads == warp_size) return own;
    constexpr int warps = Threads / warp_size;
    if (lane_index() == 0) block.shared.largest[block.warp] = own;
    sync();
    return __reduce_max_sync(all_lanes,
                             block.shared.largest[block.warp / warps * warps + lane_index() % warps]);
  }

  Block& block;
  int token;
  bool leads;  // of the teams in the grid that have this token
  int thread = fresh_thread() % Threads;
};

/// Of the inputs, for weights that stay subnormal. An input of 2^48 or more becomes infinite.
KJIT_CONSTANT float magnification = 0x1p80F;

template <bool Magnified>
u32 as_input(u32 pair) {
  return Magnified ? multiply_add_pairs<bf16>(pair, pack_pair<bf16>(magnification, magnification), 0x80008000)
                   : pair;
}

/// Where a pair of inputs is kept. A thread of a quad loads 16 bytes of each run, and tensor cores need
/// those to be every fourth pair of it.
template <bool Dealt>
constexpr u32 place_of_pair(u32 pair) {
  return Dealt ? pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4 : pair;
}

/// A token's inputs, as they are or in the form that a matrix multiplies.
template <bool Dealt = false, bool Magnified = false>
struct InputRow {
  void store(u32 first, const Four<bf16>& four) const {
    const auto given = __builtin_bit_cast(uint2, four);
    const uint2 pairs{as_input<Magnified>(given.x), as_input<Magnified>(given.y)};
    u32* place = reinterpret_cast<u32*>(elements) + place_of_pair<Dealt>(first / 4 * 2);
    if constexpr (Dealt) {
      place[0] = pairs.x;
      place[place_of_pair<Dealt>(1)] = pairs.y;
    } else {
      *reinterpret_cast<uint2*>(place) = pairs;
    }
  }

  bf16* elements;
};

/// A thread's part of a vector: its four elements of each turn, for `Count` turns.
template <class Team, int Width, int Count = ceil_div(Width / 4, Team::threads)>
struct VectorPart {
  using Fours = Array<Four<bf16>, Count>;

  int index(int i) const { return (first_turn + i) * Team::threads + team.thread; }
  bool has(int i) const { return index(i) < Width / 4; }

  Fours read(const void* vector) const {
    Fours fours{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (has(i)) fours[i] = Four<bf16>::at(vector, 4 * index(i));
    }
    return fours;
  }

  /// What was sent so many phases ago, from an element of the row on.
  Fours receive_from(int channel, int age = 1, int first = 0) const {
    return receive<Four<bf16>, Count>(team.block.p, team.block.phase - age, [&](int i) {
      return four_at(team.block, channel, team.token, first + 4 * index(i), has(i));
    });
  }

  void send_to(int channel, const Fours& fours, int first = 0) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (has(i))
        send(four_at(team.block, channel, team.token, first + 4 * index(i)), team.block.phase, fours[i]);
    }
  }

  template <class Row>
  void store(Row row, const Fours& fours) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (has(i)) row.store(4 * index(i), fours[i]);
    }
  }

  const Team& team;
  int first_turn = 0;
};

/// Calls `visit` with parts of up to `Most` turns, which make up the vector.
template <int Width, int Most, class Team, class Visit>
void for_each_part(const Team& team, const Visit& visit) {
  constexpr int turns = ceil_div(Width / 4, Team::threads);
  constexpr int at_once = ceil_div(turns, ceil_div(turns, Most));
#pragma unroll 1
  for (int turn = 0; turn < turns; turn += at_once) visit(VectorPart<Team, Width, at_once>{team, turn});
}

/// Gives a warp its own copy of some of a mixer's inputs. `source_of(four)` is that one's place among them.
template <class Inputs, int Fours, class SourceOf>
const Inputs& receive_for_warp(const Block& block, int token, const SourceOf& source_of) {
  const auto own = [lane = fresh_lane()](int i) { return i * warp_size + lane; };
  const auto got = receive<Four<bf16>, ceil_div(Fours, warp_size)>(block.p, block.phase - 1, [&](int i) {
    return four_at(block, projected_channel, token, source_of(own(i)), own(i) < Fours);
  });
  Inputs& inputs = block.scratch<Inputs[workers]>()[block.warp];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < got.size; ++i) {
    if (own(i) < Fours) reinterpret_cast<Four<bf16>*>(&inputs)[own(i)] = got[i];
  }
  __syncwarp();
  return inputs;
}

inline float sum_of_squares(const Four<bf16>& x) {
  return fmaf(x[0], x[0], x[1] * x[1]) + fmaf(x[2], x[2], x[3] * x[3]);
}

/// Rounds `value(e)` for each of four elements.
template <class Value>
Four<bf16> four_of(const Value& value) {
  return Four<bf16>::round({value(0), value(1), value(2), value(3)});
}

}  // namespace kjit::device::megakernel
