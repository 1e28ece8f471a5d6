// A layer's experts, and the steps around them that run in their phases.
#pragma once

#include <array>

#include "model/steps.hpp"

namespace kjit::models {

struct ExpertBlock {
  /// It is empty for a layer with none. Throws Unavailable for wiring that the megakernel lacks.
  static ExpertBlock of(const Layer& layer);

  bool holds(const Step& step) const { return first <= &step && &step <= last; }
  bool speaks_for(const Step& step) const { return holds(step) && step.as<Moe>() == nullptr; }

  const Step* first = nullptr;
  const Step* last = nullptr;

  // Of the hidden state.
  const Norm* router_norm = nullptr;
  const Norm* experts_norm = nullptr;
  const Norm* mlp_norm = nullptr;

  // An MLP that every token takes, if there is one.
  const Projection* expand = nullptr;
  const Projection* contract = nullptr;

  // Either the experts work between these two,
  const Projection* into = nullptr;
  const Projection* out_of = nullptr;

  // or their outputs and the MLP's each have a norm, and their sum another, or there is neither.
  std::array<const Norm*, 2> branch_norms{};
  const Norm* post_norm = nullptr;
};

}  // namespace kjit::models
