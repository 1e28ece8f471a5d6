#pragma once

#include "../matrix/layer.h"
#include "layout.h"

namespace kjit::device {

using QuantNarrowWidths = Widths<8, 16, 32>;
using QuantMiddleWidths = Widths<64, 96, 128>;
using QuantWideWidths = Widths<16, 32, 64, 96, 128>;
using QuantWidestWidths =
    Widths<176, 256>;  // on Hopper, but not for FP8 in groups, which takes two sets of sums

enum : int {
  fp8_group = 128,
  fp8_run = 2048,       // inputs that tensor cores sum, with no groups
  quantize_piece = 32,  // inputs that a thread takes at a time
  max_quantize_threads = 512,
  plain_warps = 8,
  plain_tokens = 8,  // for each warp
};

/// A stage has panels of x, each group's `blocks` of weights, each group's rows of scales and of zero points,
/// and then any scales of x. If x is `rounded`, it has a byte for each input. Many groups' zero points would
/// take too many registers.
struct QuantStage {
  constexpr QuantStage(WeightLayout layout, bool rounded, int width, bool on_hopper)
      : blocks{on_hopper && width <= 32 && !(layout.zero_points && layout.group_size == 32) ? 4
               : rounded || (on_hopper && width <= 128)                                     ? 2
                                                                                            : 1},
        words_bytes{blocks * layout.block_bytes()},
        scale_rows{layout.group_size == 0 ? 0 : layout.scale_rows(blocks * block_inputs)},
        zero_rows{layout.zero_points ? layout.groups(blocks * block_inputs) : 0},
        contents{rounded ? blocks / 2 : blocks, blocks * block_inputs,
                 words_bytes + scale_rows * layout.scale_row_bytes() + zero_rows * group_rows,
                 rounded ? 4 * scale_rows : 0} {}

  struct Offsets {
    int words;
    int scales;
  };

  constexpr Offsets offsets(int group, int groups, int width) const {
    const int x_bytes = contents.panels * width * panel_row_bytes;
    return {x_bytes + group * words_bytes,
            x_bytes + groups * words_bytes + group * (contents.weight_bytes - words_bytes)};
  }

  constexpr int x_scales_offset(int groups, int width) const { return offsets(groups, groups, width).scales; }

  int blocks;
  int words_bytes;
  int scale_rows;
  int zero_rows;
  StageContents contents;
};

/// A stage of the kernel for many rows of FP8 in groups: a panel of x, the first and then the second block of
/// each tile of weights, the tiles' scales, and the tokens'.
struct Fp8BlockStage {
  enum : int {
    tokens = 2 * group_rows,
    tiles = 4,
    block_bytes = int{group_rows} * block_inputs,
    tile_scale_bytes = 4 * group_rows / strip_rows,
    words = tokens * panel_row_bytes,
    scales = words + 2 * tiles * block_bytes,
    x_scales = scales + tiles * tile_scale_bytes,
    end = x_scales + 4 * tokens,
  };
};

/// Strides are in bytes, from tile to tile.
struct PackedOperand {
  const unsigned char* words;
  long long words_stride;
  const unsigned char* scales;
  long long scales_stride;
  const unsigned char* zeros;
  long long zeros_stride;
  int tiles;
  int inputs;
};

struct QuantLinearParams {
  Matrix x;  // if it is rounded, each two bytes count as an element
  Schedule schedule;
  int early_inputs;  // whose weights are brought into L2 while the previous kernel ends
  PackedOperand weight;
  const float* x_scales;  // [groups, tokens]
  long long x_scales_stride;
  LayerOutput output;
};

struct PrepareParams {
  const void* x;
  long long stride;
  void* prepared;
  float* scales;
  long long scales_stride;
  const float* fixed_scale;
  const int* order;
  int inputs;
};

/// The input whose integer stands at `place` in a quantised row. Within each eight units, integer MMA gives a
/// thread two that are neighbours, where the packed weights give it two that are four apart.
constexpr int input_at(int place, bool sparse) {
  const int size = sparse ? 4 : 2;
  const int unit = place / size;
  return (unit / 8 * 8 + unit % 8 / 2 + unit % 2 * 4) * size + place % size;
}

}  // namespace kjit::device
