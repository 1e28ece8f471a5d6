#pragma once

#include <kjit/ops/mamba2.hpp>

#include "kernels_src/recurrent/mamba2_params.h"
#include "ops/recurrent/sequences.hpp"
#include "ops/warp_tuned.hpp"

namespace kjit::ops {

template <>
struct Definition<Mamba2Spec> : WarpTuned {
  using Spec = Mamba2Spec;

  static constexpr std::string_view name = "mamba2";
  static constexpr std::string_view summary = "Mamba-2's recurrence, a token at a time or in chunks";
  static constexpr auto kernels = std::to_array<std::string_view>({name, "mamba2_scan"});

  static void fields(auto& spec, auto& visit) {
    visit("dtype", spec.dtype, "bf16");
    visit("heads", spec.heads, "a multiple of groups");
    visit("groups", spec.groups, "of b and c");
    visit("head_dim", spec.head_dim, "a multiple of 16, up to 1024");
    visit("state_dim", spec.state_dim, "a multiple of 16, up to 256");
    visit("batch_invariant", spec.batch_invariant,
          "the same bits also when a sequence is cut at multiples of 32");
  }

  KJIT_ARGUMENTS(x, b, c, dt, a_log, dt_bias, d, state, y, offsets, slots, keep, snapshots);

  struct Plan {
    Spec spec;
    int threads;
    int scan_warps;
    int shared_bytes;
  };

  struct Call {
    void enqueue(Queue& queue);

    const Plan& plan;
    device::Mamba2Params params;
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
