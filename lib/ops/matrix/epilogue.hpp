// What follows a layer's product, as a snippet.
#pragma once

#include <kjit/ops/linear.hpp>

#include "ops/snippets.hpp"

namespace kjit::ops {

inline constexpr std::string_view swiglu_snippet = "silu(gate) * up";
inline constexpr std::string_view geglu_snippet = "gelu_tanh(gate) * up";

constexpr bool is_gated(const auto& spec) { return spec.swiglu || spec.geglu; }

void epilogue_fields(auto& spec, auto& visit, std::string_view meaning) {
  visit("inputs", spec.inputs, inputs_meaning);
  visit("epilogue", spec.epilogue, meaning);
}

inline constexpr std::string_view epilogue_meaning =
    "C++ for a new value, from value, row and column, and any gate and up";

/// Checks the snippet and its tensors, and gives the spec the gate that they imply.
template <class Spec>
void resolve_snippet(Spec& spec) {
  spec.epilogue = jit::checked_snippet("epilogue", spec.epilogue);
  require_names<Spec>("inputs", spec.inputs, {"value", "gate", "up", "row", "column", "expert"});
  require_used("inputs", spec.inputs, {spec.epilogue});
  if constexpr (requires { spec.swiglu; }) {
    const auto uses = [&](std::string_view name) { return jit::mentions(spec.epilogue, name); };
    if (uses("gate") && uses("up") && !uses("value") && !is_gated(spec)) spec.swiglu = true;
  }
}

/// Gives a spec a gate. The two that have fields of their own keep them, which stored tuning goes by.
void set_gate(auto& spec, std::string_view snippet) {
  spec.geglu = snippet == geglu_snippet;
  if constexpr (requires { spec.swiglu; }) spec.swiglu = !spec.geglu;
  if (!spec.geglu && snippet != swiglu_snippet) spec.epilogue = snippet;
}

/// `Config::<name>::apply(tensors, sum or gate, up, row, column, expert)`
struct Epilogue {
  static Epilogue of(const auto& spec) {
    return {spec.geglu ? geglu_snippet : spec.swiglu ? swiglu_snippet : "", spec.epilogue, spec.inputs};
  }

  Config& add_to(Config& config, std::string_view name = "Epilogue") const;

  std::string_view gate;
  std::string snippet{};
  TensorTypes inputs{};
  bool of_experts = false;
};

}  // namespace kjit::ops
