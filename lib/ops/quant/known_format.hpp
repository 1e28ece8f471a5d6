// Formats may have tensors of the same shapes, as INT6 2:4 and dense INT4 do. So the memory of PackedWeights
// is known by its address, and a call that would misread it is refused.
#pragma once

#include "ops/quant/packed_shape.hpp"

namespace kjit::ops {

/// While the result lives, these words have this format.
std::shared_ptr<const void> remember_format(const void* words, const WeightFormat& format);

/// Throws, with the remedy, if they are known to have another format, or are shaped as the other sparsity's.
void require_format(std::string_view name, const ConstTensorView& words, const PackedShape& shape);

}  // namespace kjit::ops
