#pragma once

#include "../quant/quant_linear_params.h"

namespace kjit::device {

using ExpertNarrowWidths = QuantNarrowWidths;
/// The widest keeps most experts whole where they have 256 rows on average.
using ExpertWideWidths = Widths<16, 32, 48, 64, 96, 128, 144, 176, 208, 256, 288>;

/// Of a tile's rows. One takes at most 256.
constexpr int copies_for(int width) { return width > 256 ? 2 : 1; }

enum : int {
  max_experts = 1024,
  sort_threads = max_experts,
  sum_threads = 128,
  nowhere = -1,
  row_alignment = 4,  // of an expert's first, for TMA to take the rows' scales
  most_expert_widths = 11,
};

/// Some of one expert's rows, cut into tiles that take their turns with the same weights. The list has it
/// once for each of them.
struct alignas(16) ExpertBand {
  short expert;
  short span;  // of a tile
  int first_tile;
  Range rows;
};

/// A pick is one of a token's chosen experts, and has a row of the values between the layers.
struct Picks {
  Indices chosen;
  long long stride;
  int tokens;

  // For one token these are null, and each pick has a tile to itself.
  int* tile_count;
  ExpertBand* bands;
  int* rows;     // of each pick, or `nowhere`
  int* sources;  // the token of each row
  int most_tiles;
  int tile_rows;  // at most
};

struct ExpertLayerParams {
  Matrix plain;  // all experts' weights, in one of these two forms
  PackedOperand packed;
  Schedule schedule;
  Picks picks;
  Matrix
      x[most_expert_widths];  // for each width of tile. If it is rounded, each two bytes count as an element
  const float* x_scales;
  long long x_scales_stride;
  int early_inputs;  // whose weights are brought into L2 while the previous kernel ends
  LayerOutput output;
};

struct ExpertSumParams {
  Picks picks;
  InputRows weights;
  const void* outputs;
  InputRows residual;
  InputRows shared;
  RowFloats shared_gate;
  OutputRows y;
};

}  // namespace kjit::device
