#pragma once

#include <kjit/runtime/compiler.hpp>

#include "kernels_src/quant/stored.h"
#include "ops/quant/packed_shape.hpp"

namespace kjit::ops {

Program repack_program(const WeightFormat& format);

/// Packs parts on the GPU, one below the other, into `words`; rows past them are zero. An `order` gives each
/// packed input's place in the parts. Waits, and gives the index of a part that is flawed, if there is one.
std::optional<int> repack(const Compiler& compiler, const Stream& stream, const PackedShape& shape,
                          std::span<const device::StoredValues> parts, const int* order, void* words);

}  // namespace kjit::ops
