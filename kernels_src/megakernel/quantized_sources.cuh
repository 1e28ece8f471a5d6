// What a quantised matrix may want done to its inputs. Each of these is a source that wraps another.
#pragma once

#include "../common/dependent_launch.cuh"
#include "../common/rounding.cuh"
#include "team.cuh"

namespace kjit::device::megakernel {

/// In the weights' order. They wait in their own order behind the place that they go to.
template <class Spec, class Source>
struct Reordered : Source, OrderOperands {
  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    bf16* unordered = inputs.elements + round_up(Spec::inputs, slice_inputs);
    for (int i = 32 * team.thread; i < Spec::inputs; i += 32 * Team::threads) prefetch_into_l2(order + i);
    Source::gather(team, InputRow<>{unordered});
    Team::sync();
#pragma unroll 4
    for (int i = team.thread; i < Spec::inputs / 4; i += Team::threads) {
      const int4 from = __ldg(reinterpret_cast<const int4*>(order) + i);
      inputs.store(4 * i, {unordered[from.x], unordered[from.y], unordered[from.z], unordered[from.w]});
    }
  }
};

/// Rounded to 8 bits and widened again, as transformers has them. Each of several parts is a row of its own,
/// and has a warp.
template <class Spec, class Source>
struct Rounded : Source, RoundingOperands {
  KJIT_CONSTANT int chunks = Spec::inputs / Spec::parts / Chunk<bf16>::size;

  template <class Team, class Row>
  void gather(const Team& team, Row inputs) const {
    const float fixed = Spec::fixed_rounding ? *fixed_scale : 0;
    Source::gather(team, InputRow<>{inputs.elements});
    Team::sync();
    if constexpr (Spec::parts == 1) {
      round_row(team, inputs, fixed);
    } else {
#pragma unroll 1
      for (int part = team.thread / warp_size; part < Spec::parts; part += Team::threads / warp_size)
        round_row(megakernel::Team<warp_size>{team.block},
                  Row{inputs.elements + part * Spec::inputs / Spec::parts}, fixed);
    }
  }

 private:
  template <class Team, class Row>
  static void round_row(const Team& team, Row inputs, float fixed) {
    auto* row = reinterpret_cast<Chunk<bf16>*>(inputs.elements);
    const Rounding of_row = Spec::rounds_groups ? Rounding{} : row_rounding(team, row, fixed);
#pragma unroll 2
    for (int i = team.thread; i < round_up(chunks, warp_size); i += Team::threads) {
      const Chunk<bf16> x = i < chunks ? row[i] : Chunk<bf16>{};
      const Chunk<bf16> y = rounded(x, Spec::rounds_groups ? fp8_group_rounding(x) : of_row);
      __syncwarp();  // the results may go where neighbours have read
      if (i >= chunks) break;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        inputs.store(8 * i + 4 * half,
                     __builtin_bit_cast(Four<bf16>, uint2{y.words[2 * half], y.words[2 * half + 1]}));
    }
  }

  template <class Team>
  static Rounding row_rounding(const Team& team, const Chunk<bf16>* row, float fixed) {
    u32 bits = 0;
#pragma unroll 2
    for (int i = team.thread; i < chunks; i += Team::threads) bits = max(bits, largest_bits(row[i]));
    const Rounding own = Rounding::of_largest<bf16>(team.largest(bits), Spec::largest_activation);
    return Spec::fixed_rounding ? own.with_scale(fixed) : own;
  }

  static Chunk<bf16> rounded(const Chunk<bf16>& x, Rounding rounding) {
    const uint2 bytes = rounding.to_e4m3(x);
    Chunk<bf16>::Floats y;
#pragma unroll
    for (int i = 0; i < y.size; i += 2) {
      const auto integer = [&](int e) {
        return rounding.raised_integer(x[e], Spec::largest_activation) - rounder;
      };
      const float2 pair = Spec::rounds_to_fp8
                              ? unpack_pair(widen_low_bytes<bf16>((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8))
                              : float2{integer(i), integer(i + 1)};
      y[i] = pair.x * rounding.scale;
      y[i + 1] = pair.y * rounding.scale;
    }
    return Chunk<bf16>::round(y);
  }
};

}  // namespace kjit::device::megakernel
