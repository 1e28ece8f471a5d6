#pragma once

#include "layer.h"

namespace kjit::device {

using NarrowWidths = Widths<8, 16, 32, 64, 96, 128>;
using WideWidths = Widths<16, 32, 64, 96, 128>;
using WidestWidths = Widths<136, 176, 192, 208, 256>;  // this and the next, on Hopper
using TallWidths = Widths<96, 128, 160, 192>;          // with three groups

/// Panels of each operand in a stage. With one, Hopper's narrow tiles would spend their time on barriers.
constexpr int linear_depth(int width, bool on_hopper) { return on_hopper && width <= 32 ? 2 : 1; }

struct LinearParams {
  Matrix weight;      // in bf12, a row is a strip's units,
  TensorMap headers;  // and these follow
  Matrix x;
  Schedule schedule;
  int early_panels;  // of the weights, which are brought into L2 while the previous kernel ends
  LayerOutput output;
};

}  // namespace kjit::device
