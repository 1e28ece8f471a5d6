// Forms in which a GPU may keep a model's bf16 weights, so that a step reads fewer bytes. They change no
// result.
#pragma once

#include <kjit/jit/program.hpp>

#include "model/checkpoint.hpp"

namespace kjit::models {

/// Each is taken wherever it can be, or nowhere, or if it is unset wherever it has been measured to be
/// faster.
struct WeightForms {
  static WeightForms from_environment();

  /// With no bf12 by default, if a sample shows that much of the model would overflow it, as a pruned one
  /// does.
  WeightForms suited_to(const Checkpoint& checkpoint, Arch arch) const;

  ModelConfig applied_to(ModelConfig config, Arch arch) const;

  std::optional<bool> bf12{};
  std::optional<bool> exact_head{};
};

/// That put a config's weights into these forms.
std::vector<Program> programs_for_forms(const ModelConfig& config);

Program bf12_program();
Program round_program();

}  // namespace kjit::models
