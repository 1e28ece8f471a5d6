#pragma once

#include "ops/quant/packed_shape.hpp"

namespace kjit::ops {

/// As PackedWeights::from_floats does, but for the packing.
/// NVFP4's rows have one scale if `largest` is the magnitude of them all, and else each its own.
LooseWeights round_to_nearest(const PackedShape& shape, const ConstTensorView& weight, float largest = 0);

}  // namespace kjit::ops
