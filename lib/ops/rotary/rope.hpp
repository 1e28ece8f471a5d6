#pragma once

#include <kjit/ops/rope.hpp>
#include <kjit/runtime/device.hpp>

#include "kernels_src/rotary/rope_params.h"
#include "ops/rotary/head_tiling.hpp"
#include "ops/rotary/rotary.hpp"

namespace kjit::ops {

template <>
struct Definition<RopeSpec> {
  using Spec = RopeSpec;

  static constexpr std::string_view name = "rope";
  static constexpr std::string_view summary = "rotary position embedding";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16, f16 or f32");
    visit("heads", spec.heads, "1 to 65536");
    visit("head_dim", spec.head_dim, "2 to 1024");
    rotary_fields(spec, visit);
  }

  static void tuning_fields(auto& tuning, auto& visit) { head_tuning_fields(tuning, visit); }

  KJIT_ARGUMENTS(x, y, positions, start_position);

  struct Plan {
    Spec spec;
    int tiles_per_token;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::RopeParams> bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates() { return head_tuning_candidates(); }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 67}}; }
  static std::vector<Sizes> bench_sizes() { return {{{"tokens", 1}}, {{"tokens", 64}}, {{"tokens", 8192}}}; }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
