#pragma once

#include "model/checkpoint.hpp"

namespace kjit::models {

/// The whole checkpoint, once every rank has opened the same one. Otherwise it throws on them all.
Checkpoint open_together(const fs::path& folder, const Ranks& ranks, bool on_gpu);

}  // namespace kjit::models
