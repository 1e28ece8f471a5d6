#pragma once

#include "kernels_src/quant/format.h"
#include "model/checkpoint.hpp"
#include "model/drafters/drafter_config.hpp"

namespace kjit::models {

/// Nothing if the folder holds a model.
std::optional<DrafterSource> open_drafter(const fs::path& folder);

/// Of a drafter's matrices, for a `draft_format`; nothing for bf16. By default it is like the target's, or
/// int8.
std::optional<device::WeightType> drafter_type(const std::optional<std::string>& format,
                                               const ModelConfig& target);

/// A drafter's description for one target, and the tensors that that names.
struct DrafterCheckpoint {
  /// Plain matrices are rounded to any `type`. Throws, naming what does not fit.
  DrafterCheckpoint(const DrafterSource& source, const ModelConfig& target,
                    std::optional<device::WeightType> type);

  /// On the GPU, beyond the target's.
  std::int64_t bytes() const;

  std::optional<Checkpoint> tensors;  // unless they are random
  DrafterConfig config;
  std::vector<Weight> stored;  // its weights that are neither the target's nor made from one
};

}  // namespace kjit::models
