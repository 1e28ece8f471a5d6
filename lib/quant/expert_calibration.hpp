#pragma once

#include "quant/block.hpp"
#include "quant/part_rounder.hpp"

namespace kjit::quant {

/// Rounds each of a block's experts on the tokens that are routed to it, and a shared one on all. Gives those
/// that had fewer tokens than inputs. Their H would be singular, so they are rounded to nearest.
std::vector<int> calibrate_experts(const PartRounder& rounder, Block& block, const models::Step& wired,
                                   const models::ComposedPlan::Mix& how, const Samples& samples,
                                   const TensorView& hidden);

}  // namespace kjit::quant
