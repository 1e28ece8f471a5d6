// Tensor parallelism, as a change to a model's steps.
#pragma once

#include "model/config.hpp"

namespace kjit::models {

/// One rank's share of a config whose matrices are not yet packed. Throws, naming what does not divide.
///
/// A block's first projection is cut by rows and its last by inputs, so that one Sum ends it.
ModelConfig split(ModelConfig whole, const Ranks& ranks);

}  // namespace kjit::models
