#pragma once

#include "../matrix/layer.h"
#include "layout.h"

namespace kjit::device {

using QuantNarrowWidths = Widths<8, 16, 32>;
using QuantMiddleWidths = Widths<64, 96, 128>;
using QuantWideWidths = Widths<16, 32, 64, 96, 128, 176, 256>;

enum : int {
  scale_row_bytes = 2 * group_rows,  // a tile's scales for one group of inputs
  quantize_piece = 32,               // inputs that a thread takes at a time
  max_quantize_threads = 512,
  plain_warps = 8,
  plain_tokens = 8,  // for each warp
};

/// A group's part of a stage is `blocks` of weights, and then `scale_rows`.
struct QuantStage {
  constexpr QuantStage(WeightLayout layout, bool integer, int width, bool on_hopper)
      : blocks{on_hopper && width <= 32                 ? 4
               : integer || (on_hopper && width <= 128) ? 2
                                                        : 1},
        scale_rows{layout.group_size == 0 ? 0 : layout.groups(blocks * block_inputs)},
        contents{integer ? blocks / 2 : blocks, blocks * block_inputs,
                 blocks * layout.block_bytes() + scale_rows * scale_row_bytes} {}

  int blocks;
  int scale_rows;
  StageContents contents;
};

struct PackedOperand {
  const unsigned* words;
  long long words_stride;  // from tile to tile
  const unsigned short* scales;
  long long scales_stride;
  int tiles;
  int inputs;
};

struct QuantLinearParams {
  Matrix x;  // if it is quantised, each two bytes count as an element
  Schedule schedule;
  int early_inputs;  // whose weights are brought into L2 while the previous kernel ends
  PackedOperand weight;
  const float* token_scales;
  LayerOutput output;
};

struct QuantizeParams {
  const void* x;
  long long stride;
  void* integers;
  float* scales;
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
