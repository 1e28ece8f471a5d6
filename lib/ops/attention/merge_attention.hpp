#pragma once

#include <kjit/ops/merge_attention.hpp>
#include <kjit/runtime/device.hpp>

#include "kernels_src/attention/merge_attention_params.h"
#include "ops/definition.hpp"
#include "ops/problem.hpp"

namespace kjit::ops {

template <>
struct Definition<MergeAttentionSpec> {
  using Spec = MergeAttentionSpec;

  static constexpr std::string_view name = "merge_attention";
  static constexpr std::string_view summary = "attention over all keys, from attention over shards of them";

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16, f16 or f32");
    visit("heads", spec.heads, "1 to 65536");
    visit("head_dim", spec.head_dim, "a multiple of 8, up to 1024");
  }

  static void tuning_fields(auto& tuning, auto& visit) { visit("warps", tuning.warps, "in a block: 1 to 8"); }

  KJIT_ARGUMENTS(parts, part_lse, output, lse);

  struct Plan {
    Spec spec;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Launch<device::MergeAttentionParams> bind(const Plan& plan, const Spec::Args& args,
                                                   const Device& device);
  static std::vector<Spec::Tuning> candidates() { return {{2}, {4}, {8}}; }

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"batch", 9}, {"parts", 3}}; }
  static std::vector<Sizes> bench_sizes() {
    return {{{"batch", 1}, {"parts", 8}}, {{"batch", 256}, {"parts", 8}}};
  }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
