// The float64 reference of a matrix product on tensor cores.
#pragma once

#include <span>
#include <vector>

#include "ops/problem.hpp"

namespace kjit::ops {

/// a bᵀ, for dense rows of `depth` elements. An element's slack is `roundings` f32 roundings at the size of
/// its terms' magnitudes summed, which no partial sum can pass.
std::vector<Expected> multiply_rows(std::span<const double> a, std::span<const double> b, std::size_t depth,
                                    double roundings);

/// What to allow for a sum of `depth` terms that stays in a tensor core.
double tensor_core_roundings(int depth);

}  // namespace kjit::ops
