#pragma once

#include "ops/quant/packed_shape.hpp"

namespace kjit::ops {

/// As PackedWeights::from_floats does, but for the packing.
LooseWeights round_to_nearest(const PackedShape& shape, const ConstTensorView& weight);

}  // namespace kjit::ops
