#pragma once

#include "model/families/blueprint.hpp"

namespace kjit::models {

/// From rope_parameters or rope_scaling, and the older keys beside them. A family with a default
/// partial_rotary_factor may turn part of a head. The model's positions grow to what the rotation reaches.
Rotation read_rotation(Blueprint& model, int head_dim);

/// Which of those two holds the parameters.
std::string_view rope_key(Blueprint& model);

/// For a family that finds the parameters itself. `name` is for messages.
Rotation rotation_from(Blueprint& model, int head_dim, const Json& parameters, std::string_view name,
                       double usual_theta);

}  // namespace kjit::models
