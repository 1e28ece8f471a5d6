#pragma once

#include <kjit/ops/delta_rule.hpp>

#include "kernels_src/recurrent/delta_rule_params.h"
#include "ops/recurrent/sequences.hpp"
#include "ops/warp_tuned.hpp"

namespace kjit::ops {

template <>
struct Definition<DeltaRuleSpec> : WarpTuned {
  using Spec = DeltaRuleSpec;

  static constexpr std::string_view name = "delta_rule";
  static constexpr std::string_view summary = "Gated DeltaNet's recurrence, a token at a time or in chunks";
  static constexpr auto kernels =
      std::to_array<std::string_view>({name, "delta_rule_many", "delta_rule_prepare", "delta_rule_scan"});

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16");
    visit("key_heads", spec.key_heads, "1 to 4096");
    visit("value_heads", spec.value_heads, "a multiple of key_heads");
    visit("key_dim", spec.key_dim, "a multiple of 16, up to 256");
    visit("value_dim", spec.value_dim, "a multiple of 16, up to 1024");
    visit("batch_invariant", spec.batch_invariant,
          "the same bits also when a sequence is cut at multiples of 32");
  }

  KJIT_ARGUMENTS(query, key, value, a, b, a_log, dt_bias, state, output, workspace, offsets, slots, keep,
                 snapshots);

  struct Plan {
    Spec spec;
    Arch arch;
    int threads;
    int stages;
    int shared_bytes;
  };

  struct Call {
    void enqueue(Queue& queue);

    const Plan& plan;
    device::DeltaRuleParams params;
    std::size_t workspace_bytes;
    int multiprocessors;
  };

  static Plan plan(Spec spec, Arch arch);
  static Program program(const Plan& plan);
  static Call bind(const Plan& plan, const Spec::Args& args, const Device& device);

  static std::vector<Sample<Spec>> samples();
  static Sizes check_sizes() { return {{"tokens", 77}, {"batch", 0}}; }
  static std::vector<Sizes> bench_sizes() { return recurrent_bench_sizes(); }
  static Problem problem(const Spec& spec, const Sizes& sizes, bool with_options);
  static Outputs reference(const Spec& spec, const Inputs& inputs);
};

}  // namespace kjit::ops
