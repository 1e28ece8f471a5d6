// A worker's slice of quantised weights, and its product with the inputs.
//
// Unpacking is what limits this, so the tensor cores take bare numbers, and their sums get the scale. A dense
// matrix's zero point comes off the sums too, as a multiple of the inputs' own sum. Its numbers can then stay
// subnormal, which the inputs make up for by being `magnified`.
#pragma once

#include "../quant/warp_products.cuh"
#include "packed_boxes.h"
#include "team.cuh"
#include "tiles.cuh"

namespace kjit::device::megakernel {

template <class Spec>
class PackedSlice {
  struct Bare : Spec {
    using Element = bf16;
    KJIT_CONSTANT int group_size = 0;
    KJIT_CONSTANT bool rounded = false;
    KJIT_CONSTANT bool integer = false;
    KJIT_CONSTANT bool s4 = false;
  };

  KJIT_CONSTANT int blocks = slice_inputs / block_inputs;
  KJIT_CONSTANT int groups = layout_of<Spec>().scale_rows(slice_inputs);
  KJIT_CONSTANT int group_runs = slice_runs / groups;
  KJIT_CONSTANT bool has_offset = Spec::magnified && is_integer(type_of<Spec>);
  KJIT_CONSTANT float lower_factor = has_offset && Spec::bits == 4 ? 16 : 1;  // as `subnormals` has it

  KJIT_CONSTANT bool fp4 = is_fp4(type_of<Spec>);
  KJIT_CONSTANT bool has_own_scales = layout_of<Spec>().own_scales_bytes() > 0;

  using Grid = Array<typename GridOf<Bare>::Numbers, 2>;  // of the thread's two rows

 public:
  static constexpr PackedBoxes boxes() { return {layout_of<Spec>(), Pass<Spec>::part_inputs}; }

  /// A slice of the inputs, and their sum over each group.
  struct Operand {
    Operand() = default;

    Operand(const InputSlice& inputs) : x{inputs} {
      constexpr u32 ones = 0x00010001;
#pragma unroll
      for (int i = 0; has_offset && i < 2 * slice_runs; ++i) {
#pragma unroll
        for (int tile = 0; tile < token_tiles; ++tile)
          multiply_add<bf16>(sums[i / 2 / group_runs][tile], {ones, ones, ones, ones},
                             as_halves(x[i / 2][tile])[i % 2]);
      }
    }

    InputSlice x;
    Array<StripSums, groups> sums{};
  };

  /// From a piece in a stage. It is strip `in_tile` of its tile.
  void read(const u8* stored, int in_tile, int piece, int warp, int lane) {
    read_words(stored, piece, warp, lane);
    read_grids(stored, in_tile, warp, lane);
  }

  void add_product(StripSums& total, const Operand& inputs) const {
    if constexpr (fp4) {
      add_fp4_product(total, inputs);
    } else {
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const StripSums sums = product_of({group * group_runs, (group + 1) * group_runs}, inputs);
        const Grid& grid = grids_[group];
#pragma unroll
        for (int tile = 0; tile < token_tiles; ++tile) {
          add_scaled(total[tile],
                     has_offset ? less_offset(sums[tile], inputs.sums[group][tile], grid) : sums[tile],
                     to_float(grid[0].scale), to_float(grid[1].scale));
        }
      }
    }
  }

  /// Takes a total to its true size.
  static void finish(StripSums& total) {
    constexpr float factor = (fp4                                 ? 0x1p126
                              : type_of<Spec> == WeightType::e4m3 ? 0x1p120
                                                                  : 0x1p133) /
                             magnification;
#pragma unroll
    for (int i = 0; Spec::magnified && i < 4 * token_tiles; ++i)
      total[i / 4][i % 4] *= i % 4 < 2 ? factor : factor / lower_factor;
  }

 private:
  StripSums product_of(Range runs, const Operand& inputs) const {
    StripSums sums{};
#pragma unroll
    for (int run = runs.begin; run < runs.end; ++run) {
      const auto weights = unpack(run);
#pragma unroll
      for (int tile = 0; tile < token_tiles; ++tile) {
        const auto& x = inputs.x[run][tile];
        // The first form spills less on Hopper, and Blackwell's compiler would not inline it.
        if constexpr (hopper) {
          (run % 2 == 0 ? add_slice<Bare, 0, float> : add_slice<Bare, 1, float>)(sums[tile], weights, x);
        } else {
          if (run % 2 == 0) add_slice<Bare, 0>(sums[tile], weights, x);
          if (run % 2 == 1) add_slice<Bare, 1>(sums[tile], weights, x);
        }
      }
    }
    return sums;
  }

  /// A group is one or two steps of 16 inputs, and its scale is a byte of the block's.
  void add_fp4_product(StripSums& total, const Operand& inputs) const {
    constexpr int group_steps = Spec::group_size / 16;
    StripSums of_slice{};
#pragma unroll
    for (int first = 0; first < 2 * slice_runs; first += group_steps) {
      const auto scale = [&](int row) {
        return fp4_scale(grids_[first / 4][row].scale, first % 4 / group_steps);
      };
#pragma unroll
      for (int tile = 0; tile < token_tiles; ++tile) {
        MatrixC sums{};
#pragma unroll
        for (int step = first; step < first + group_steps; ++step)
          multiply_add<bf16>(sums, unpack(step / 2).parts[step % 2],
                             as_halves(inputs.x[step / 2][tile])[step % 2]);
        add_scaled((has_own_scales ? of_slice : total)[tile], sums, scale(0), scale(1));
      }
    }
#pragma unroll
    for (int tile = 0; has_own_scales && tile < token_tiles; ++tile)
      add_scaled(total[tile], of_slice[tile], own_scales_[0], own_scales_[1]);
  }

  static float fp4_scale(u32 bytes, int which) {
    if (type_of<Spec> == WeightType::mxfp4)
      return __uint_as_float(which == 0 ? bytes << 23 & 0x7f800000 : bytes >> 8 << 23);
    return to_float(f16{static_cast<u16>(widen_to_f16(bytes)[which / 2] >> which % 2 * 16)});
  }

  /// Past the end, the last block stands in. It is valid, and the inputs are zero there.
  void read_words(const u8* stored, int piece, int warp, int lane) {
    constexpr Box box = boxes().of[PackedBoxes::words];
    const int last = (Pass<Spec>::inputs_of(piece) - 1) / block_inputs;
#pragma unroll
    for (int i = 0; i < blocks; ++i) {
      const int block = warp * blocks + i;
      words_[i].load(stored + (box.tile_rows % blocks == 0 ? block : min(block, last)) * box.width(), lane,
                     lane / 4);
    }
  }

  void read_grids(const u8* stored, int in_tile, int warp, int lane) {
    constexpr Box box = boxes().of[PackedBoxes::scales];
    constexpr int scales_offset = boxes().offset(PackedBoxes::scales);
    constexpr int zeros_offset = boxes().offset(PackedBoxes::extras);
    constexpr bool shared_scales = layout_of<Spec>().rows_to_a_scale() > 1;
#pragma unroll
    for (int i = 0; i < 2 * groups; ++i) {
      const int group = Spec::group_size == 0 ? 0 : warp * groups + i / 2;
      const int row = lane / 4 + i % 2 * 8;
      const auto* scales =
          reinterpret_cast<const typename Spec::Scale*>(stored + scales_offset + group * box.width());
      const auto* zeros = reinterpret_cast<const i8*>(stored + zeros_offset + group * strip_rows);
      grids_[i / 2][i % 2] = {scales[shared_scales ? in_tile : row], Spec::zero_points ? zeros[row] : 0};
      if (has_own_scales && i < 2)
        own_scales_[i] = reinterpret_cast<const float*>(stored + zeros_offset)[row];
    }
  }

  Slice<Spec::sparse> unpack(int run) const {
    if constexpr (Spec::magnified) {
      return words_[run / 2].subnormals(run % 2);
    } else {
      const Grid& grid = grids_[run / group_runs];
      return words_[run / 2].floats(run % 2, {grid[0], grid[1]});
    }
  }

  static MatrixC less_offset(const MatrixC& sums, const MatrixC& of_inputs, const Grid& grid) {
    constexpr int offset = layout_of<Spec>().offset();
    const float upper = -offset - grid[0].zero;
    const float lower = (-offset - grid[1].zero) * static_cast<int>(lower_factor);
    MatrixC rest;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rest[i] = fmaf(upper, of_inputs[i], sums[i]);
      rest[i + 2] = fmaf(lower, of_inputs[i], lower_factor > 1 ? sums[i + 2] - sums[i] : sums[i + 2]);
    }
    return rest;
  }

  Array<PackedWords<Bare>, blocks> words_{};
  Array<Grid, groups> grids_{};
  Array<float, 2> own_scales_{1, 1};
};

}  // namespace kjit::device::megakernel
