#pragma once

#include <kjit/ops/causal_conv.hpp>

#include "kernels_src/recurrent/causal_conv_params.h"
#include "ops/recurrent/sequences.hpp"
#include "ops/warp_tuned.hpp"

namespace kjit::ops {

template <>
struct Definition<CausalConvSpec> : WarpTuned {
  using Spec = CausalConvSpec;

  static constexpr std::string_view name = "causal_conv";
  static constexpr std::string_view summary = "a causal convolution of each channel, which carries its state";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16 or f16");
    visit("channels", spec.channels, "a multiple of 8");
    visit("width", spec.width, "tokens that an output sees: 2 to 8");
    visit("silu", spec.silu, "apply silu to the sum");
    visit("bias", spec.bias, "add bias to the sum first");
  }

  KJIT_ARGUMENTS(x, weight, state, y, offsets, slots, keep, snapshots, bias);

  struct Plan {
    Spec spec;
    int threads;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::CausalConvParams> bind(const Plan& plan, const Spec::Args& args,
                                               const Device& device);

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 77}, {"batch", 0}}; }
  static std::vector<Sizes> bench_sizes() { return recurrent_bench_sizes(); }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
