#pragma once

#include <kjit/ops/gated_norm.hpp>

#include "kernels_src/norm/gated_norm_params.h"
#include "ops/warp_tuned.hpp"

namespace kjit::ops {

template <>
struct Definition<GatedNormSpec> : WarpTuned {
  using Spec = GatedNormSpec;

  static constexpr std::string_view name = "gated_norm";
  static constexpr std::string_view summary = "RMS normalisation of each head, times a gate";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("heads", spec.heads, "1 to 65536");
    visit("head_dim", spec.head_dim, "a multiple of 8, up to 2048");
    visit("epsilon", spec.epsilon, "added to the mean square");
    visit("normalize", spec.normalize, "false only gates, and takes no weight");
    visit("sigmoid", spec.sigmoid, "in place of silu");
    visit("gelu", spec.gelu, "in place of silu, with the tanh form");
    visit("gate_first", spec.gate_first, "normalise the gated x, with a weight for each head");
  }

  KJIT_ARGUMENTS(x, gate, weight, y);

  struct Plan {
    Spec spec;
    int threads;
    int threads_per_row;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::GatedNormParams> bind(const Plan& plan, const Spec::Args& args, const Device& device);

  static std::vector<Sample<Spec>> samples();
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
