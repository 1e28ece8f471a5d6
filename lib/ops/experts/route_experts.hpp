#pragma once

#include <kjit/ops/route_experts.hpp>

#include "kernels_src/experts/route_experts_params.h"
#include "ops/warp_tuned.hpp"

namespace kjit::ops {

template <>
struct Definition<RouteExpertsSpec> : WarpTuned {
  using Spec = RouteExpertsSpec;

  static constexpr std::string_view name = "route_experts";
  static constexpr std::string_view summary = "each token's best experts, and their weights";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "of the logits: bf16, f16 or f32");
    visit("experts", spec.experts, "1 to 1024");
    visit("top_k", spec.top_k, "experts for each token: 1 to 32");
    visit("sigmoid", spec.sigmoid, "in place of the softmax");
    visit("bias", spec.bias, "it counts for the choice, and not for the weights");
    visit("normalize", spec.normalize, "divide a token's weights by their sum");
    visit("scale", spec.scale, "then multiply them by this");
    visit("groups", spec.groups, "equal runs of the experts: 1 to 32");
    visit("top_groups", spec.top_groups, "choose within so many of them, the best");
    visit("group_best", spec.group_best, "a group's score is the sum of so many of its best: 1 or 2");
    visit("scales", spec.scales, "each expert has one more factor for its weight");
  }

  KJIT_ARGUMENTS(logits, chosen, weights, bias, scales);

  struct Plan {
    Spec spec;
    int threads;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::RouteExpertsParams> bind(const Plan& plan, const Spec::Args& args,
                                                 const Device& device);

  static std::vector<Sample<Spec>> samples();
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
