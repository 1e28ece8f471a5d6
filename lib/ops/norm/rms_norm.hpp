#pragma once

#include <span>

#include <kjit/ops/rms_norm.hpp>
#include <kjit/runtime/device.hpp>

#include "kernels_src/norm/rms_norm_params.h"
#include "ops/definition.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

template <>
struct Definition<RmsNormSpec> {
  using Spec = RmsNormSpec;

  static constexpr std::string_view name = "rms_norm";
  static constexpr std::string_view summary = "y = x * rsqrt(mean(x^2) + epsilon) * w, over the last axis";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16, f16 or f32");
    visit("hidden", spec.hidden, "row width, 1 to 32768");
    visit("epsilon", spec.epsilon, "added to the mean square");
    visit("weight", spec.weight, "plain (w), one_plus (1 + w) or none");
    visit("residual", spec.residual, "add residual to x first, and store that as sum");
    visit("post_norm", spec.post_norm, "normalise x with post_weight before residual is added");
    visit("fp8", spec.fp8, "round y again, to e4m3 and scales, for quant_linear");
    visit("group_size", spec.group_size, "with fp8, elements to a scale: 128, or 0 for a whole row");
    visit("scaled_sum", spec.scaled_sum, "multiply the sum with residual by sum_scale");
  }

  static void tuning_fields(auto& tuning, auto& visit) {
    visit("threads_per_row", tuning.threads_per_row, "a power of two");
    visit("warps", tuning.warps, "in a block: a power of two up to 32");
  }

  KJIT_ARGUMENTS(x, weight, y, residual, sum, post_weight, scales, sum_scale);

  struct Plan {
    Spec spec;
    int rows_per_block;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::RmsNormParams> bind(const Plan& plan, const Spec::Args& args, const Device& device);
  static std::vector<Spec::Tuning> candidates();

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"rows", 67}}; }
  static std::vector<Sizes> bench_sizes() { return {{{"rows", 1}}, {{"rows", 64}}, {{"rows", 8192}}}; }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

/// The reference for one row. `weight` is unused when `kind` is none.
void normalize_row(std::span<const double> x, const double* weight, NormWeight kind, double epsilon,
                   Expected* y);

}  // namespace kjit::ops
