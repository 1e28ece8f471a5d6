#pragma once

#include "models/config.hpp"
#include "models/config_keys.hpp"

namespace kjit::models {

/// Sets the attention's frequencies and scale, and the positions that they reach. Only a family with a
/// `usual_share` below 1 may rotate part of a head.
void read_rotation(Keys& keys, double usual_share, ModelConfig& config);

}  // namespace kjit::models
