// Tensor parallelism, as a change to a model's steps.
#pragma once

#include "model/checkpoint.hpp"

namespace kjit::models {

/// One rank's share of a config whose matrices are not yet packed. Throws, naming what does not divide.
///
/// A block's first projection is cut by rows and its last by inputs, so that one all-reduce ends it.
ModelConfig split(ModelConfig whole, const Ranks& ranks);

/// The whole checkpoint, once every rank has opened the same one. Otherwise it throws on them all.
Checkpoint open_together(const fs::path& folder, const Ranks& ranks, bool on_gpu);

}  // namespace kjit::models
